"""Narrow floats against ml_dtypes, posits against rational arithmetic, and users' formats."""

import math
import operator
import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests import recorded, samples
from tests.layouts import assert_same
from tests.reference import floating, minifloat
from tests.reference.minifloat import posit_code, posit_value

NARROW = [each.dtype for each in fk.DataType if each.kind == "float" and each.bits <= 8 and each.signed]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def near_boundaries(dtype, wide):
    values = np.unique(minifloat.every(dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    values = np.concatenate([values, (values[1:] + values[:-1]) / 2, values[-1] * np.linspace(-1.3, 1.3, 417)]).astype(
        wide
    )
    return np.concatenate(
        [samples.edges(wide), values, *[np.nextafter(values, wide(end)) for end in (-np.inf, np.inf)]]
    )


@pytest.mark.parametrize("dtype", [*NARROW, BFLOAT16], ids=str)
@pytest.mark.sampled(5)
def test_casts(dtype):
    codes, x = minifloat.every(dtype), near_boundaries(dtype, np.float32)
    assert_same(fk.cast(codes, np.float32), codes.astype(np.float32))
    assert_same(fk.cast(codes, np.float16), codes.astype(np.float32).astype(np.float16))
    assert_same(fk.cast(x, dtype, saturate=False), x.astype(dtype))
    for wide, saturate in (np.float32, None), (np.float64, None), (np.float64, True):
        x = near_boundaries(dtype, wide)
        x = x if dtype.name.startswith(("float8", "bf")) else x[~np.isnan(x)]
        assert_same(fk.cast(x, dtype, saturate=saturate), minifloat.nearest(x.astype(np.float64), dtype, saturate))
    assert fk.get_format(dtype.name).min_value == ml_dtypes.finfo(dtype).min


@pytest.mark.parametrize("dtype", [*NARROW, BFLOAT16], ids=str)
@pytest.mark.parametrize("op", floating.OPERATIONS)
@pytest.mark.sampled(20)
def test_every_pair(rng, dtype, op):
    codes = minifloat.every(dtype)
    a, b = (codes[:, None], codes) if dtype.itemsize == 1 else (codes, rng.permutation(codes))
    exact = floating.OPERATIONS[op](a.astype(np.float32), b.astype(np.float32)).astype(np.float64)
    result, expected = getattr(fk, op)(a, b), minifloat.nearest(exact, dtype)
    if not np.isnan(codes).any():
        expected[np.isnan(exact)] = 0
    assert_same(result, expected)
    if op in ("mul", "add", "sub", "div"):
        fits = abs(exact) <= float(ml_dtypes.finfo(dtype).max)
        assert_same(result[fits], floating.OPERATIONS[op](a, b)[fits])


@pytest.mark.parametrize(
    "case",
    recorded.cases("posit", "add", "sub", "mul", "div", "sqrt", "to_float64", "from_float64"),
    ids=lambda case: case["id"],
)
def test_recorded_posits(case):
    format = fk.posit(case["nbits"], case["es"])
    if case["op"] == "from_float64":
        return assert_same(fk.cast(case["a"], format).data, case["exact"])
    operands = [fk.CustomTensor(case[role], format) for role in "ab" if role in case]
    result = np.asarray(*operands) if case["op"] == "to_float64" else getattr(fk, case["op"])(*operands).data
    assert_same(result, case["exact"])


def posit_sizes():
    quick = [(2, 0), (3, 1), (5, 4), (8, 2), (12, 0), (16, 1), (17, 3), (27, 0), (32, 0), (32, 2), (32, 4)]
    return [
        pytest.param(n, es, marks=() if (n, es) in quick else pytest.mark.full) for n in range(2, 33) for es in range(5)
    ]


@pytest.mark.parametrize(("bits", "es"), posit_sizes())
@pytest.mark.sampled(3)
def test_posits(rng, bits, es):
    format = fk.posit(bits, es)
    ends = [
        code % (1 << bits) for middle in (0, 1 << bits - 1, 1 << bits - 2) for code in range(middle - 2, middle + 3)
    ]
    a, b = (np.array([*rng.permutation(ends), *rng.integers(0, 1 << bits, 150)], format.dtype) for _ in "ab")
    values = [[posit_value(int(code), bits, es) for code in codes] for codes in (a, b)]
    x, y = fk.CustomTensor(a, format), fk.CustomTensor(b, format)
    assert_same(np.asarray(x), np.array([np.nan if value is None else float(value) for value in values[0]]))
    for name, op in {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "div": operator.truediv,
        "minimum": min,
    }.items():
        exact = [
            None if None in pair or (name == "div" and not pair[1]) else op(*pair) for pair in zip(*values, strict=True)
        ]
        assert getattr(fk, name)(x, y).data.tolist() == [posit_code(value, bits, es) for value in exact], name
    ties = [float(posit_value(2 * int(code) + 1, bits + 1, es)) for code in a]
    for dtype in np.float32, np.float64:
        reals = np.array(ties, dtype)
        reals = np.concatenate([reals, np.nextafter(reals, dtype(0)), samples.edges(dtype)])
        expected = [posit_code(Fraction(value) if math.isfinite(value) else None, bits, es) for value in reals.tolist()]
        assert fk.cast(reals, format).data.tolist() == expected
    assert format.min_value == posit_value((1 << bits - 1) + 1, bits, es)
    assert fk.get_format(format.name) is pickle.loads(pickle.dumps(format)) is format


def decode(bits):
    return (bits - 65536 if bits >= 32768 else bits) / 2048


def encode(x):
    return 0 if math.isnan(x) else round(min(max(x * 2048, -32768), 32767))


def refusing(x):
    if x > 100:
        raise OverflowError("too large for this format")
    return int(x)


@pytest.fixture(scope="session")
def q4_11():
    return fk.register_format("fixed_point", 16, decode, encode, ops={"add": lambda a, b: a + b})


def test_two_functions_give_every_operation(rng, q4_11):
    a, b = samples.pairs(rng, "int16", "int16")
    x, y = (fk.CustomTensor(each.view(np.uint16), q4_11) for each in (a, b))
    u, v = a / 2048, b / 2048
    for result, exact in (
        (fk.cast(u * 1.3, q4_11), u * 1.3),
        (x * y, u * v),
        (x - y, u - v),
        (x / y, u / v),
        (x + 1.5, u + 1.5),
        (fk.maximum(x, y), np.maximum(u, v)),
        (fk.clamp(x, -1, 0.3), u.clip(-1, 0.3)),
        (fk.tanh(x), np.tanh(u)),
        (fk.log(x), np.log(u)),
        (fk.min(x.reshape(-1, 1), axis=1), u),
        (fk.sort(x)[0], np.sort(u)),
    ):
        assert result.format is q4_11
        assert result.data.view(np.int16).tolist() == [encode(value) for value in exact]
    assert_same((x + y).data.view(np.int16), a + b)  # The override wraps.
    assert_same(fk.cast(fk.cast(x, fk.posit(32)), np.float64), u)
    assert q4_11.min_value == -16
    assert fk.get_format("fixed_point") is pickle.loads(pickle.dumps(x)).format is q4_11


def test_wide_formats(rng):
    single = fk.register_format(
        "single", 32, lambda bits: np.uint32(bits).view(np.float32), lambda x: np.float32(x).view(np.uint32)
    )
    double = fk.register_format(
        "double", 64, lambda bits: np.uint64(bits).view(np.float64), lambda x: np.float64(x).view(np.uint64)
    )
    for format, dtype in (single, np.float32), (double, np.float64):
        x = samples.values(rng, dtype)
        t = fk.cast(x, format)
        assert_same((t * t).data.view(dtype), x * x)
        assert_same(fk.sort(t)[1], x.argsort(kind="stable"))
        assert format.min_value == np.finfo(dtype).min


def test_an_exception_reaches_the_caller():
    format = fk.register_format("picky", 7, lambda bits: 1 / (bits - 127) + bits, refusing)
    for size in 3, 200_000:
        x = np.ones(size)
        assert fk.cast(x, format).data.tolist() == [1] * size
        assert fk.sort(fk.cast(x.astype(np.uint8), format))[1].tolist() == list(range(size))
        x[-1] = 101
        with pytest.raises(OverflowError, match="too large for this format"):
            fk.cast(x, format)
    for function in fk.exp, fk.max, fk.sort:
        with pytest.raises(ZeroDivisionError):
            function(fk.CustomTensor(np.uint8([5, 127]), format))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "fixed_point"}, "already registered"),
        ({"name": "posit8_es2"}, "already registered"),
        ({"bits": 65}, "bits is 65"),
        ({"to_float": lambda bits: Fraction(bits)}, "to_float does not compile"),
        ({"from_float": lambda x: "text"}, "from_float returns"),
        ({"from_float": 3}, "from_float does not compile"),
        ({"ops": {"pow": operator.pow}}, "ops is"),
        ({"ops": {"add": lambda a: a}}, r"ops\['add'\] does not compile"),
        ({"min_value": -np.inf}, "min_value"),
    ],
)
@pytest.mark.sampled(5)
def test_refusals(q4_11, changes, message):
    with pytest.raises(fk.ValidationError, match=message):
        fk.register_format(**{"name": "new", "bits": 16, "to_float": decode, "from_float": encode} | changes)
    with pytest.raises(fk.ValidationError, match="not registered"):
        fk.get_format("new")


def test_refusals_say_what_to_write():
    with pytest.raises(fk.ValidationError, match=r"@numba\.njit"):
        fk.register_format("calls_python", 16, lambda bits: decode(bits), encode)
    with pytest.raises(fk.ValidationError, match="posit8_es2"):
        fk.get_format("posit8")
    with pytest.raises(fk.ValidationError, match=r"fastk\.posit\(8\)"):
        fk.cast([1.0], "posit8")


def test_a_name_stands_for_its_latest_format():
    x, fused = np.float32([1.5, 3]), fk.fuse(lambda x: fk.cast(x, "named_steps"))
    assert fk.cast(x, "posit8_es2").format is fk.posit(8, 2) is fk.TensorInfo(2, "posit8_es2").data_type
    assert np.asarray(fk.CustomTensor(np.uint8([64]), "posit8_es2")).tolist() == [1]
    for steps in 2, 4:
        fk.register_format("named_steps", 8, lambda bits: bits / steps, lambda x: int(x * steps))  # noqa: B023
        for result in fk.cast(x, "named_steps"), fk.add(x, 0, dtype="named_steps"), fused(x), fused(x):
            assert result.data.tolist() == [1.5 * steps, 3 * steps]
