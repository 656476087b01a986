"""Calibration by percentile and by least squared error, and `Observer`."""

import pickle
import warnings

import numpy as np
import pytest

import fastk as fk

SHAPES = {
    "normal": lambda rng, shape: rng.standard_normal(shape, np.float32),
    "relu": lambda rng, shape: np.maximum(rng.standard_normal(shape, np.float32), 0),
    "heavy": lambda rng, shape: np.float32(rng.standard_t(3, shape) - 1),
}


def error(x, q, axis=None):
    return np.square(np.asarray(fk.quantize(x, q)) - x, dtype=np.float64).sum(axis)


def least_error(x, low, high, symmetric):
    """Over a grid of ranges."""
    factors = np.linspace(0.1, 1, 31)
    ends = [(a * x.min(), (a if symmetric else b) * x.max()) for a in factors for b in ([1] if symmetric else factors)]
    errors = []
    for bottom, top in ends:
        scale = max(top, -bottom) / high if symmetric else (top - bottom) / (high - low)
        zero = 0 if symmetric else np.rint(-bottom / scale) + low
        errors.append(np.square((np.clip(np.rint(x / scale) + zero, low, high) - zero) * scale - x).sum())
    return min(errors)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(("dtype", "low", "high", "symmetric"), [("uint4", 0, 15, False), ("int8", -128, 127, True)])
@pytest.mark.sampled(2)
def test_mse_is_near_the_best(rng, name, dtype, low, high, symmetric):
    x = SHAPES[name](rng, 6000)
    best, observer = least_error(x, low, high, symmetric), fk.Observer(dtype, symmetric=symmetric)
    assert error(x, fk.calibrate(x, dtype, symmetric=symmetric, method="mse")) < 1.02 * best
    assert error(x, observer.update(x).result()) < 1.04 * best


@pytest.mark.parametrize(
    ("shape", "axis", "block_size"),
    [((6, 300), 0, None), ((300, 6), -1, None), ((5, 100), 1, 32), ((2, 70000), 0, None)],
)
@pytest.mark.sampled(2)
def test_channels_and_blocks_are_calibrated_like_tensors(rng, shape, axis, block_size):
    x = SHAPES["heavy"](rng, shape)
    rows = [x[0, :32], x[0, 32:64], x[0, 64:96], x[0, 96:]] if block_size else np.moveaxis(x, axis, 0)
    for options in {"method": "mse"}, {"method": "percentile", "percentile": 90}:
        q = fk.calibrate(x, "int4", axis=axis, block_size=block_size, **options)
        assert [fk.calibrate(row, "int4", **options).scale for row in rows] == q.scale.ravel()[: len(rows)].tolist()
        lazy = pytest.importorskip("dask.array").from_array(x, [n // 2 + 1 for n in shape])
        assert fk.calibrate(lazy, "int4", axis=axis, block_size=block_size, **options) == q
    granularity = {"axis": axis, "block_size": block_size}
    assert error(x, fk.calibrate(x, "int4", method="mse", **granularity)) < error(
        x, fk.calibrate(x, "int4", **granularity)
    )


def test_mse_keeps_a_grid_that_fits(rng):
    pixels = np.float32(rng.binomial(255, 0.5, 100_000))
    pixels[:2] = 0, 255
    assert fk.calibrate(pixels, method="mse") == fk.calibrate(pixels[:999], method="mse") == fk.QuantizationInfo(1)


@pytest.mark.parametrize(("length", "tolerance"), [(5000, 1e-6), (200_000, 0.008)])
def test_percentiles(rng, length, tolerance):
    x = SHAPES["heavy"](rng, length)
    clipped, ordered = length // 100, np.sort(x)
    q = fk.calibrate(x, method="percentile", percentile=99)
    assert 255 * q.scale == pytest.approx(ordered[-1 - clipped] - ordered[clipped], tolerance)
    q = fk.calibrate(x, np.int8, symmetric=True, method="percentile", percentile=99)
    assert 127 * q.scale == pytest.approx(np.sort(abs(x))[-1 - clipped], tolerance)
    assert fk.calibrate(x, method="percentile", percentile=100) == fk.calibrate(x)


def test_a_huge_outlier_leaves_the_percentile_of_its_channel_alone(rng):
    x = np.float32(rng.uniform(0, 2.55, (70_000, 2)))
    x[0, 1] = -1e9
    options = {"axis": 1, "method": "percentile", "percentile": 99}
    for q in fk.calibrate(x, **options), fk.Observer(**options).update(x[1:]).update(x[:1]).result():
        assert q.scale == pytest.approx([0.0099, 0.0099], 0.2)


def test_float_codes_span_the_largest_size():
    q = fk.calibrate(np.float32([1, -896]), "float8_e4m3fn")
    assert q == fk.QuantizationInfo(2) and fk.quantize([1, -896], q).data.tolist() == [0.5, -448]


def test_counts_do_not_stop(rng):
    x, observer = rng.random(1 << 20, np.float32), fk.Observer(method="percentile")
    for _ in range(64):
        observer.update(x)
    assert 0.99 < 255 * observer.update(np.full(4000, 100.0)).result().scale < 1
    assert (
        0.99
        < 255
        * fk.calibrate(
            np.broadcast_to(np.append(x, np.float32([100] * 62)), (64, x.size + 62)), method="percentile"
        ).scale
        < 1
    )


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_batches_may_come_in_any_order_and_be_merged(rng, method, axis):
    batches = [SHAPES["heavy"](rng, (9000, 3)) * gain for gain in (1e-7, 1, 0, 30)]
    whole, first, second = (fk.Observer(np.int8, method, axis=axis) for _ in range(3))
    expected = whole.update(np.concatenate(batches)).result()
    first.update(batches[0]).update(batches[3]).update(batches[0][:0])
    size = len(pickle.dumps(second.update(batches[2])))
    second = pickle.loads(pickle.dumps(second.update(batches[1])))
    assert first.merge(second).result() == expected and expected.code_type is fk.DataType.S8
    assert len(pickle.dumps(first)) <= size + 100
    if method == "minmax":
        assert expected == fk.calibrate(np.concatenate(batches), np.int8, axis=axis)


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_an_observer_meets_a_mask(rng, method):
    observer = fk.Observer(method=method).update(rng.standard_normal(50_000))
    before = observer.result()
    for bad in -np.inf, np.nan, 1e300:
        with pytest.raises(fk.ValidationError, match="batch has NaN, infinity"):
            observer.update([1, bad])
        with pytest.raises(fk.ValidationError, match="x has NaN, infinity"):
            fk.calibrate([1, bad], method=method)
    assert observer.result() == before
    scale = observer.update(np.float32([-3e38])).result().scale
    assert scale < 1 if method == "percentile" else 1e36 < scale < 2e36


@pytest.mark.parametrize("method", ["percentile", "mse"])
def test_zeros_and_constants(method):
    for count in 3, 70000:
        assert fk.calibrate(np.zeros(count), method=method) == fk.QuantizationInfo(1)
        x = np.full(count, 0.3, np.float32)
        assert error(x, fk.calibrate(x, method=method)) < 1e-9
    assert fk.calibrate(np.zeros((0, 2)), axis=1, method=method).scale.tolist() == [1, 1]


def test_symmetric_is_a_truth_value():
    for call in lambda: fk.calibrate([1.0], symmetric="no"), lambda: fk.Observer(symmetric="no"):
        with pytest.raises(fk.ValidationError, match="True or False"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fk.Observer().result(), "no values"),
        (lambda: fk.Observer().merge(fk.Observer(np.int8)), "use an Observer\\('uint8'"),
        (lambda: fk.Observer(axis=0).update(np.ones(2)).update(np.ones(3)), "3 channels"),
        (lambda: fk.Observer(method="entropy"), "method is"),
        (lambda: fk.calibrate([1], method="percentile", percentile=0.9999), "50 to 100"),
        (lambda: fk.calibrate([1], percentile=99), "method='percentile'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(fk.ValidationError, match=message):
        call()


@pytest.mark.full
def test_real_activations_beside_pytorch():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name, seen = "distilbert/distilgpt2", {}
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    for label, module in model.named_modules():
        if label.endswith(("ln_1", "c_attn", "c_proj", "act")):
            module.register_forward_hook(lambda _, __, y, label=label: seen.setdefault(label, []).append(y.detach()))
    for text in fk.Observer.__doc__, fk.calibrate.__doc__, fk.cast.__doc__, np.histogram.__doc__[:900]:
        model(**tokenizer(text, return_tensors="pt"))
    ratios = []
    with warnings.catch_warnings(action="ignore"):
        for batches in seen.values():
            theirs, ours = torch.ao.quantization.HistogramObserver(), fk.Observer()
            for batch in batches:
                theirs(batch), ours.update(batch)
            x, (scale, zero_point) = torch.cat(batches, 1).numpy(), theirs.calculate_qparams()
            ratios.append(error(x, ours.result()) / error(x, fk.QuantizationInfo(float(scale), int(zero_point))))
    print(f"{len(ratios)} layers: {min(ratios):.3f} to {max(ratios):.3f}, mean {np.mean(ratios):.3f}")
    assert max(ratios) < 1.005 and np.mean(ratios) < 1
