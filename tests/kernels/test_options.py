"""Every option of every function changes the result or is refused."""

import inspect
import itertools

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests.reference.integer import ROUNDINGS

Info = fk.QuantizationInfo
INTS, FLOATS = np.int8([[100, -7, 5], [-128, 3, 9]]), np.float32([[1.124, -2.5, 1e6], [0.5, -0.3, 2.5]])
CODES = fk.QTensor(np.arange(-128, 128, dtype=np.int8), Info(0.1, 3))
PAIRS = [fk.QTensor(each.copy(), Info(0.1, 3)) for each in np.broadcast_arrays(CODES.data[:, None], CODES.data)]
UNARY = ("abs", "neg", "conj", "sqrt", "exp", "log", "sigmoid", "tanh", "sin", "cos")
BINARY = ("mul", "add", "sub", "div", "absdiff", "minimum", "maximum")
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")

#: Each function's operands and fixed options, in calls that between them give every option something to do.
CALLS = {
    **{name: [((FLOATS,), {}), ((CODES,), {"quantization": Info(0.2)})] for name in UNARY},
    **{
        name: [((INTS, number), {}) for number in (2.5, 0.01, -300, 300)]
        + [(PAIRS, {"quantization": Info(scale)}) for scale in (0.2, 0.23)]
        for name in BINARY
    },
    **{name: [((INTS, 5), {})] for name in COMPARISONS},
    **{name: [((INTS,), {})] for name in ("clamp", "min", "max", "minmax", "argmin", "argmax", "sort")},
    **{name: [((INTS, 2), {})] for name in ("shift_left", "shift_right", "bitwise_and", "bitwise_or", "bitwise_xor")},
    "bitwise_not": [((INTS,), {})],
    **{name: [((FLOATS, 2), {}), ((CODES, 2), {"quantization": Info(0.2)})] for name in ("atan2", "pow")},
    "hamming": [((INTS.view(np.uint8), INTS.view(np.uint8)[::-1]), {})],
    "stack": [(([INTS, -INTS],), {})],
    "topk": [((INTS,), {"k": 2})],
    "where": [((INTS > 0, INTS, 3), {}), ((True, CODES, 3), {})],
    "lut": [((INTS,), {"table": np.arange(256)})],
    "cast": [((FLOATS,), {"dtype_or_format": dtype}) for dtype in (np.int8, np.float16)],
    "quantize": [((FLOATS,), {"q": Info(1, 9)})],
    "fake_quantize": [((FLOATS,), {"q": Info(1, 9)})],
    "dequantize": [((CODES,), {})],
    "requantize": [((CODES,), {"q": Info(0.2)})],
    "calibrate": [((FLOATS,), {}), ((FLOATS,), {"axis": 1}), ((FLOATS,), {"method": "percentile", "percentile": 80})],
    **{name: [((FLOATS,), {})] for name in ("sum", "mean", "softmax")},
    **{name: [((INTS,), {})] for name in ("layer_norm", "rms_norm")},
    "dot": [((INTS, INTS), {})],
    "correlate": [((INTS,), {"weights": [0.5, 1, 0.25]})],
    "max_pool": [((PAIRS[0],), {"size": 3})],
    "avg_pool": [((PAIRS[0][120:140, :4],), {"size": 2, "padding": 1})],
    "resize": [((INTS,), {"shape": 5})],
}
OTHER_VALUES = {
    **dict.fromkeys(("dtype", "dtype_or_format"), np.int16),
    **dict.fromkeys(("q", "quantization"), Info(0.3, 1)),
    **dict.fromkeys(("saturate", "keepdims", "descending", "symmetric"), True),
    "scale": 0.5,
    "overflow": "wrap",
    "rounding": "ceil",
    "convention": "litert",
    "min": 0,
    "max": 0,
    "table": -np.arange(256),
    "axis": 0,
    "block_size": 2,
    "k": 1,
    "percentile": 60,
    **dict.fromkeys(("weight", "bias", "eps"), 2),
    "method": "mse",
    "seed": 1,
    "tensor_scale": 0.5,
    "importance": [1, 2, 3],
    "largest": False,
    **dict.fromkeys(("size", "step", "shape"), 4),
    "weights": [1, 2],
    "axes": 1,
    "mode": "constant",
    "padding": 2,
    "count_padding": True,
}
#: `out` has a test of its own, and `stable=False` permits any order of ties, so also the stable one.
NO_OPTIONS = {"base", "exponent", "a", "b", "x", "y", "t", "condition", "count", "values", "out", "stable"}


def outcome(function, *operands, **options):
    """All that a result says, or None if the call is refused."""

    def described(result):
        if isinstance(result, tuple):
            return [described(each) for each in result]
        if isinstance(result, Info):
            return result, result.code_type
        codes = result if isinstance(result, np.ndarray) else result.data
        return codes.dtype, codes.shape, codes.tobytes(), getattr(result, "quantization", None)

    try:
        return described(function(*operands, **options))
    except fk.ValidationError:
        return None


def parameters(name):
    return inspect.signature(getattr(fk, name)).parameters


def test_every_function_is_listed():
    functions = [name for name in fk.__all__ if inspect.isfunction(getattr(fk, name))]
    assert {name for name in functions if "out" in parameters(name)} <= CALLS.keys()


@pytest.mark.parametrize(
    ("name", "option"), [(name, option) for name in CALLS for option in parameters(name) if option not in NO_OPTIONS]
)
@pytest.mark.sampled(25)
def test_an_option_changes_the_result_or_is_refused(name, option):
    function, other = getattr(fk, name), {option: OTHER_VALUES[option]}
    pairs = [
        (outcome(function, *operands, **fixed), outcome(function, *operands, **fixed | other))
        for operands, fixed in CALLS[name]
    ]
    assert all(before is not None for before, _ in pairs)
    assert any(after not in (None, before) for before, after in pairs) or all(after is None for _, after in pairs)


@pytest.mark.parametrize("name", [name for name in CALLS if "out" in parameters(name) and name != "minmax"])
def test_out_is_written(name):
    function, (operands, fixed) = getattr(fk, name), CALLS[name][0]
    expected = function(*operands, **fixed)
    codes = expected if isinstance(expected, np.ndarray) else expected.data
    out = np.full_like(codes, 77)
    function(*operands, **fixed, out=out)
    assert out.tobytes() == codes.tobytes()


HALVES = fk.register_format("options_halves", 8, lambda bits: bits / 2, lambda x: int(min(max(2 * x, 0), 255)))
TARGETS = [np.int8, np.uint64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float32, np.complex64]
#: Ties in every narrower type, values beside them, and overflow.
TIES = np.float64([sign * (2**bits + low) for sign in (1, -1) for bits in range(26) for low in (0.5, 0.75, 1, 1.5, 3)])
TIES = np.append(TIES, [1e39, -1e39, 300])


@pytest.mark.parametrize(
    "target", [*TARGETS, bool, fk.posit(8), HALVES], ids=lambda each: getattr(each, "__name__", str(each))
)
@pytest.mark.sampled(5)
def test_a_cast_heeds_its_policies_for_every_result(target):
    results = [outcome(fk.cast, TIES, target, rounding=each, overflow="saturate") for each in ROUNDINGS]
    if target is np.uint64:  # Where negative values saturate, some policies agree.
        results = [outcome(fk.cast, TIES, target, rounding=each, overflow="wrap") for each in ROUNDINGS]
    assert all(a is None or a != b for a, b in itertools.combinations(results, 2))
    assert outcome(fk.cast, TIES, target, overflow="wrap") != outcome(fk.cast, TIES, target)
    ends = [outcome(fk.cast, TIES, target, saturate=each) for each in (True, False)]
    assert ends[0] is None or ends[0] != ends[1]


def test_quantized_results_heed_rounding():
    def through_kernel(rounding):
        kernel = fk.CpuQuantizeKernel()
        kernel.configure(fk.TensorInfo.of(TIES), fk.TensorInfo(TIES.shape, np.int8, Info(1)), rounding=rounding)
        return kernel.run(TIES)

    def through_cast(rounding):
        out = fk.QTensor(np.empty(256, np.int8), Info(1))
        return fk.cast(fk.QTensor(CODES.data, Info(0.25)), rounding=rounding, out=out)

    for function in (
        through_kernel,
        through_cast,
        lambda rounding: fk.quantize(TIES, Info(1), np.int8, rounding=rounding),
    ):
        assert len({outcome(function, each) for each in ROUNDINGS} - {None}) == len(ROUNDINGS)
    assert outcome(fk.quantize, FLOATS, Info(1), rounding="floor", convention="torch") is None


@pytest.mark.parametrize("name", BINARY)
def test_the_policies_of_arithmetic_are_for_plain_integers(name):
    function = getattr(fk, name)
    assert outcome(function, FLOATS, 0.1, rounding="floor", overflow="wrap") == outcome(function, FLOATS, 0.1)
    assert outcome(function, CODES, CODES, quantization=Info(1), overflow="wrap") is None
