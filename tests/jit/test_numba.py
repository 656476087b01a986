"""Configured kernels inside `@njit` code."""

import gc
import itertools
import math
import threading
import weakref

import ml_dtypes
import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import fastk as fk
from fastk.kernels import jitted
from tests import processes
from tests.catalogue import CALLS, codes
from tests.layouts import LAYOUTS, assert_padding_untouched, assert_same, place

Info = fk.TensorInfo
GAIN = 2


@numba.njit(nogil=True)
def run(kernel, *operands):
    return kernel.run(*operands)


@numba.njit(parallel=True)
def run_rows(kernel, a, b, out, short):
    for row in numba.prange(len(a)):
        kernel.run(a[row], b[row, : b.shape[1] - 2 * (row == short)], out=out[row])


def configured(cls, *arguments, **options):
    kernel = cls()
    kernel.configure(*[Info.of(each) if isinstance(each, np.ndarray) else each for each in arguments], **options)
    return kernel


@pytest.fixture
def served(monkeypatch):
    """The calls that came to Python."""
    requests, serve = [], jitted.JittedKernel.serve
    monkeypatch.setattr(jitted.JittedKernel, "serve", lambda *pair: (requests.append(pair[1]), serve(*pair)))
    return requests


@pytest.fixture
def images(rng):
    return rng.integers(0, 256, (2, 37, 70), np.uint8)


def saturated(values):
    return np.clip(values, 0, 255).astype(np.uint8)


def test_any_extents_run_without_python(rng, images, served):
    kernel = configured(fk.CpuAddKernel, *images)
    for shape in (2, 3), (9, 300), (0, 4), (3, 1000), (9, 300), (9, 300), (9, 300):
        a, b = rng.integers(0, 256, (2, *shape), np.uint8)
        assert_same(run(kernel, a, b, np.empty_like(a)), saturated(a.astype(int) + b))
        assert_same(run(kernel, a, b), saturated(a.astype(int) + b))
    assert sum(request.is_unbound for request in served) == 2


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "byte_swapped"])
def test_layouts_and_broadcasting(images, layout):
    a, b, kernel = *images, configured(fk.CpuSubKernel, *images)
    for other in b, b[:1], b[:, :1], b:
        out = LAYOUTS[layout](a.shape, a.dtype)
        run(kernel, place(a, layout), np.asfortranarray(other), out)
        assert_same(out, saturated(a.astype(int) - other))
        assert_padding_untouched(out)


def test_overlap_is_as_if_the_sources_were_copied(images):
    kernel = configured(fk.CpuAddKernel, *images)
    for _ in range(2):
        x, y = images.copy()
        run(kernel, x, x, x)
        run(kernel, y[1:], y[:-1], y[1:])
        assert_same(x, saturated(2 * images[0].astype(int)))
        assert_same(y[1:], saturated(images[1, 1:].astype(int) + images[1, :-1]))


def test_numbers_change_without_python(served):
    x = np.arange(-300, 300, dtype=np.int16)
    kernel = configured(fk.CpuMulKernel, x, 0.3)
    assert_same(run(kernel, x), fk.mul(x, 0.3))
    for gain in np.linspace(0.1, 3, 40).tolist():
        assert_same(run(kernel, x, gain), fk.mul(x, gain))
    assert len(served) <= 6
    for gain in 3, -2, 1 << 60, (1 << 60) + 1, np.float32(0.1), np.uint64(1), np.uint64((1 << 64) - 1), True:
        assert_same(run(kernel, x, gain), kernel.run(x, gain), repr(gain))


@pytest.mark.full
def test_special_numbers():
    x = np.float32([1, -2, 0])
    kernel = configured(fk.CpuMulKernel, x, 2.0)
    for gain in [1.5, math.inf, -math.inf, math.nan, -0.0, 0.0] * 2:
        assert_same(run(kernel, x, gain), fk.mul(x, gain))


def test_reductions_and_several_results(rng):
    for axis in None, -1, 0:
        kernel = configured(fk.CpuMinMaxKernel, Info((4, 5), np.float32), axis=axis)
        for shape in (3, 70), (50, 9), (2, 3, 4), (5, 3, 8):
            x = rng.standard_normal(shape, np.float32)
            low, high = run(kernel, x)
            assert_same(low, np.asarray(x.min(axis)))
            assert_same(high, np.asarray(x.max(axis)))
    assert run(kernel, x + 1, (low, high))[1] is high
    assert_same(high, x.max(0) + 1)


@pytest.mark.full
def test_types_that_numba_lacks_come_as_bits():
    x = np.linspace(-3, 3, 50).astype(ml_dtypes.bfloat16)
    kernel = configured(fk.CpuExpKernel, x)
    assert_same(run(kernel, x.view(np.uint16)).view(x.dtype), fk.exp(x))


def test_fused_numbers_and_captures(images, monkeypatch):
    blend = fk.fuse(lambda a, b, alpha: (a * alpha + b * (1 - alpha)) * GAIN)
    kernel = configured(blend.kernel, *images, 0.5)
    for alpha in 0.25, 0.5, 0.25, 1 / 3:
        assert_same(run(kernel, *images, alpha), blend(*images, alpha))
    assert_same(run(kernel, *images), blend(*images, 0.5))
    monkeypatch.setitem(globals(), "GAIN", 1)
    assert_same(run(kernel, *images), saturated(np.rint(images.sum(0) / 2)))


@pytest.mark.full
def test_arithmetic_on_a_fused_bodys_numbers_needs_no_python(served):
    body = fk.fuse(lambda x, t, n: fk.stack([x * (1 - t / 3), x * (-n * 5 + 0), x / (t * n), x + 2 / t]))
    x = np.float64([1, -3])
    kernel = configured(body.kernel, x, 0.5, 1)
    for t, n in itertools.product(np.linspace(0.1, 2, 9).tolist(), range(-2, 3)):
        assert_same(run(kernel, x, t, n), body(x, t, n))
    assert len(served) <= 8
    for t, n in [(1e308, 9), (0.5, 1 << 52), (0.5, (1 << 52) + 1), (math.inf, 1)] * 2:
        assert_same(run(kernel, x, t, n), body(x, t, n))
    with pytest.raises(ZeroDivisionError):
        run(kernel, x, 0.0, 1)
    squared = configured(fk.fuse(lambda x, t, n: x * t**2 + (n - 1)).kernel, x, 0.5, 1)
    for t, n in (2.0, 1), (3.0, 1), (2.0, 2), (2.0, 1):
        assert_same(run(squared, x, t, n), x * t**2 + (n - 1))


def test_fused_body_that_looks_at_shapes_and_numbers():
    @numba.njit
    def both(kernel, x):
        return kernel.run(x[:2], 1.0)[1], kernel.run(x, 1.0)[1], kernel.run(x, -1.0)[1], kernel.run(x[:2], 1.0)[1]

    x = np.full(4, 8, np.float32)
    kernel = configured(fk.fuse(lambda a, sign: a / a.shape[-1] if sign > 0 else a * 3).kernel, x, 1.0)
    assert both(kernel, x) == (4, 2, 24, 4)


@pytest.mark.full
def test_fused_channels_and_quantizations(rng):
    pixels, q = rng.integers(0, 256, (9, 31, 3), np.uint8), fk.QuantizationInfo([0.5, 2], [3, 4], axis=-1)
    body = fk.fuse(lambda p, q: fk.quantize(fk.cast(fk.stack([p[..., 0] + p[..., 1], p[..., 2]]), np.float32), q))
    kernel = configured(body.kernel, pixels, q)
    for part in pixels, pixels[1:5], pixels[:3]:
        assert_same(run(kernel, part), body(part, q).data)


@pytest.mark.full
def test_sums_and_fused_reductions(rng, served):
    x = rng.standard_normal((6, 50), np.float32)
    for body in fk.fuse(lambda x: x / fk.sum(x * x, -1, keepdims=True)), fk.fuse(lambda x: x - fk.mean(x, 0)):
        kernel = configured(body.kernel, x)
        for part in x, x[:3], x[:, :9].copy():
            assert_same(run(kernel, part), body(part))
    kernel = configured(fk.CpuDotKernel, x, x)
    run(kernel, x, x[0])
    served.clear()
    assert_same(run(kernel, x[2:], x[1]), fk.dot(x[2:], x[1]))
    assert not served


@pytest.mark.full
def test_each_run_draws_a_fresh_seed():
    x, body = np.full(500, 0.5, np.float32), fk.fuse(lambda x: fk.cast(x, np.uint8, rounding="stochastic"))
    kernel = configured(body.kernel, x)
    assert len({run(kernel, x).tobytes() for _ in range(3)}) == 3


def test_prange(images, served):
    kernel, out = configured(fk.CpuAddKernel, *images), np.empty_like(images[0])
    run_rows(kernel, *images, out, -1)
    assert_same(out, saturated(images.sum(0)))
    assert len(served) <= numba.get_num_threads()


@pytest.mark.parametrize("row", [0, 36])
def test_a_wrong_shape_inside_prange_raises(images, row):
    kernel, out = configured(fk.CpuAddKernel, *images), np.empty_like(images[0])
    with pytest.raises(fk.ValidationError, match="broadcast"):
        run_rows(kernel, *images, out, row)
    run_rows(kernel, *images, out, -1)


@pytest.mark.parametrize("held", ["global", "in a helper", "stored"])
@pytest.mark.sampled(1)
def test_a_kernel_that_is_no_argument_raises_from_every_row_of_prange(images, held):
    kernel, (a, b), out = configured(fk.CpuAddKernel, *images), images, np.empty_like(images[0])
    helper = numba.njit(lambda a, b, out: kernel.run(a, b, out))

    def direct(stored, a, b, out, short):
        for row in numba.prange(len(a)):
            kernel.run(a[row], b[row, 2 * (row == short) :], out[row])

    def by_helper(stored, a, b, out, short):
        for row in numba.prange(len(a)):
            helper(a[row], b[row, 2 * (row == short) :], out[row])

    def from_list(stored, a, b, out, short):
        for row in numba.prange(len(a)):
            stored[0].run(a[row], b[row, 2 * (row == short) :], out[row])

    rows = numba.njit(parallel=True)({"global": direct, "in a helper": by_helper, "stored": from_list}[held])
    stored = numba.typed.List([kernel]) if held == "stored" else None
    for row in [0, 30, 36] * 3:
        with pytest.raises(fk.ValidationError, match="broadcast"):
            rows(stored, a, b, out, row)
        rows(stored, a, b, out, -1)
        assert_same(out, saturated(images.sum(0)))


def test_a_wrong_shape_raises_and_writes_nothing(images):
    kernel, out = configured(fk.CpuAddKernel, *images), np.zeros((37, 69), np.uint8)
    run(kernel, *images, np.empty_like(images[0]))
    with pytest.raises(fk.ValidationError, match="shape"):
        run(kernel, *images, out)
    assert not out.any()


@pytest.mark.full
def test_a_users_exception_gets_out():
    inverse = fk.vectorize(lambda x: 1 // x)
    x = np.arange(1, 9, dtype=np.int32)
    kernel = configured(fk.fuse(lambda x: inverse(x)).kernel, x)
    out = run(kernel, x)
    with pytest.raises(ZeroDivisionError):
        run(kernel, x - 1, out)


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ((np.zeros(3), np.zeros(3, np.uint8)), r"src1 is array\(float64.*configured for a tensor of uint8"),
        ((np.zeros(3, np.uint8), 2), "src2 is int64"),
        ((np.zeros(3, np.uint8),), "got 1 operands, but it takes src1, src2, dst"),
        ((np.frombuffer(bytes(3), np.uint8),) * 3, "dst is read-only"),
    ],
)
def test_wrong_types_do_not_compile(images, operands, message):
    with pytest.raises(TypingError, match=message):
        run(configured(fk.CpuAddKernel, *images), *operands)


def test_kernels_that_cannot_run(images):
    class Logging(fk.CpuAddKernel):
        def run(self, *tensors):
            raise AssertionError

    with pytest.raises(TypingError, match="not configured"):
        run(fk.CpuAddKernel(), *images)
    with pytest.raises(TypingError, match="a run of its own"):
        run(configured(Logging, *images), *images)


def test_an_argument_follows_configure_and_a_constant_does_not(images):
    kernel = configured(fk.CpuAddKernel, *images)
    frozen = numba.njit(lambda a, b: kernel.run(a, b))
    assert_same(frozen(*images), run(kernel, *images))
    compiled = len(run.signatures)
    kernel.configure(*map(Info.of, images), overflow="wrap")
    assert_same(run(kernel, *images), images[0] + images[1])
    assert_same(frozen(*images[:, :1]), saturated(images[:, :1].sum(0)))
    assert len(run.signatures) == compiled


def test_a_global_or_stored_fused_kernel_keeps_what_it_captured():
    gain, weights, x = 2, np.float32([1, 2]), np.ones((3, 2), np.float32)
    kernel = configured(fk.fuse(lambda x, by: x * weights * gain if range(round(by)) else x).kernel, x, 1.0)
    frozen, stored = numba.njit(lambda x, by: kernel.run(x, by)), numba.typed.List([kernel])
    assert frozen(x, 1.0)[0].tolist() == [2, 4]
    gain, weights[:] = 3, 5
    for part, by in (x, 1.0), (x[:1], 1.0), (x, 2.0):  # The last two need the body again.
        assert frozen(part, by)[0].tolist() == [2, 4]
        assert run(kernel, part, by)[0].tolist() == [15, 15]
    assert numba.njit(lambda stored, x: stored[0].run(x, 4.0))(stored, x)[0].tolist() == [2, 4]


@pytest.mark.full
def test_a_body_that_cannot_be_frozen_must_be_an_argument():
    gains, x = itertools.repeat(2), np.ones(2, np.float32)
    kernel = configured(fk.fuse(lambda x: x * next(gains)).kernel, x)
    assert run(kernel, x).tolist() == [2, 2]
    with pytest.raises(Exception, match="pass the kernel as an argument"):
        numba.njit(lambda x: kernel.run(x))(x)


@pytest.mark.full
def test_a_table_that_is_given_or_captured():
    x, table = np.uint8([0, 3, 9]), np.arange(5000, dtype=np.int16)
    given = configured(fk.fuse(lambda x, table: fk.lut(x, table)).kernel, x, table)
    captured = configured(fk.fuse(lambda x: fk.lut(x, table)).kernel, x)
    for _ in range(3):
        table += 7
        assert run(given, x, table).tolist() == run(captured, x).tolist() == table[x].tolist()


@pytest.mark.full
def test_a_kernel_comes_back_and_is_freed(images):
    kernel = configured(fk.CpuAddKernel, *images)
    run(kernel, *images)
    assert numba.njit(lambda kernel: kernel)(kernel) is kernel
    kernel = weakref.ref(kernel)
    gc.collect()
    assert kernel() is None


def test_python_threads(rng, images):
    kernel, wrong = configured(fk.CpuAddKernel, *images), []
    run(kernel, *images)

    def work(seed):
        for rows, columns in np.random.default_rng(seed).integers(1, 37, (300, 2)):
            a, b = images[:, :rows, :columns].copy()
            wrong.append((run(kernel, a, b) != saturated(a.astype(int) + b)).any())

    workers = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, workers))
    assert len(wrong) == 1200 and not any(wrong)


@pytest.mark.full
@pytest.mark.parametrize("call", CALLS, ids=str)
def test_every_kernel(rng, call):
    def bits(tensor):
        array = codes(tensor)
        is_known = array.dtype.type.__module__ == "numpy" and array.dtype != np.float16
        return array if is_known else array.view(f"u{array.itemsize}")

    kernel = call.configured(call.tensors(rng, [(9, 331)] * len(call.sources)))
    for shape in (9, 331), (5, 40):
        tensors = call.tensors(rng, [shape] * len(call.sources))
        results, expected = run(kernel, *map(bits, tensors)), kernel.run(*tensors)
        for result, wanted in zip(
            *[each if type(each) is tuple else [each] for each in (results, expected)], strict=True
        ):
            assert_same(result.view(codes(wanted).dtype), codes(wanted))


@pytest.mark.full
@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_a_global_kernel_in_a_fresh_process(layer):
    """Its first use is inside Numba's compiler."""
    code = """
        import numba, pytest, fastk as fk
        kernel = fk.CpuMulKernel()
        kernel.configure(fk.TensorInfo((8,), np.float32), 3)

        @numba.njit(parallel=True)
        def triple(x, short):
            for row in numba.prange(len(x)):
                kernel.run(x[row], x[row, 2 * (row == short):])

        triple(x := np.ones((4, 1 << 20), np.float32), -1)
        assert (x == 3).all()
        for row in 0, 3:
            with pytest.raises(fk.ValidationError, match="shape"):
                triple(x, row)
    """
    processes.script(code, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="2")


@pytest.mark.full
def test_a_cached_function(tmp_path):
    (tmp_path / "user.py").write_text(
        "import numba, numpy as np, fastk as fk\n"
        "@numba.njit(cache=True)\n"
        "def apply(kernel, x):\n"
        "    return kernel.run(x)\n"
        "kernel = fk.CpuAbsKernel()\n"
        "kernel.configure(fk.TensorInfo((2,), np.int8))\n"
        "print(apply(kernel, np.int8([-128, -3])), len(apply.stats.cache_hits))\n"
    )
    assert [processes.python(tmp_path / "user.py").strip() for _ in range(2)] == ["[127   3] 0", "[127   3] 1"]
