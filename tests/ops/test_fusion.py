"""Fused functions give the bits of the unfused calls, and never a stale result."""

import builtins
import enum
import math
import pickle
import sys
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastk as fk
from fastk.jit.codegen.engine import compilation_count
from tests.allocations import peak_bytes
from tests.catalogue import BF16, F8, POSIT8, POSIT16, QS8, QU8, S8, U8, codes, drawn, tensor
from tests.layouts import LAYOUTS, assert_same, blank, guarded, place

TYPES = [
    "uint8",
    "uint8",
    "int8",
    "int16",
    "int32",
    "float16",
    "float32",
    "float32",
    "float64",
    BF16,
    F8,
    POSIT8,
    POSIT16,
]
SHAPES = [(23, 70, 3), (23, 70, 3), (23, 70, 1), (3,), (23, 1, 1), ()]
CHANNELS = fk.QuantizationInfo([0.1, 0.2, 0.3], [1, 2, 3], axis=-1)
A = np.arange(6, dtype=np.uint8)
GAIN = 2


@fk.fuse
def blend(fg, bg, alpha):
    return fk.add(fk.mul(fg, alpha, scale=1 / 255), fk.mul(bg, fk.sub(255, alpha), scale=1 / 255))


def random_step(rng, count):
    """A function, the places of its array operands, its other arguments and its options."""
    a, b, c = rng.integers(max(count - 4, 0), count, 3)
    result = [{}, {}, {"dtype": TYPES[rng.integers(len(TYPES))]}, {"quantization": U8}][rng.integers(4)]
    binary = getattr(fk, rng.choice(["mul", "add", "sub", "div", "minimum", "maximum"]))
    steps = [
        *[(binary, (a, b), (), result)] * 3,
        (binary, (a,), ([3, -2, 0.37, 255][rng.integers(4)],), result),
        (fk.mul, (a, b), (), {"scale": [1 / 255, 2**-5][rng.integers(2)], "rounding": "floor"}),
        (getattr(fk, rng.choice(["abs", "sqrt", "exp", "log", "sigmoid", "tanh"])), (a,), (), result),
        (fk.clamp, (a,), (-1, 40), {}),
        (fk.cast, (a,), (TYPES[rng.integers(len(TYPES))],), {}),
        (fk.quantize, (a,), ([S8, CHANNELS][rng.integers(2)], "int8"), {}),
        (fk.dequantize, (a,), (), {}),
        (fk.lut, (a,), (rng.integers(0, 999, 256).astype(np.int16),), {}),
        (fk.less, (a, b), (), {}),
        (fk.where, (a, b, c), (), {}),
    ]
    return steps[rng.integers(len(steps))]


def fused_equals_unfused(seed):
    rng = np.random.default_rng(seed)
    inputs = []
    for _ in range(rng.integers(1, 4)):
        type, shape = [*TYPES, QU8, QS8][rng.integers(len(TYPES) + 2)], SHAPES[rng.integers(len(SHAPES))]
        values = drawn(rng, type, shape)
        inputs.append(tensor(type, place(values, rng.choice(list(LAYOUTS)[:-1])) if shape else values))
    values, steps, length = list(inputs), [], rng.integers(2, 9)
    while len(steps) < length:
        function, places, arguments, options = step = random_step(rng, len(values))
        try:
            values.append(function(*[values[at] for at in places], *arguments, **options))
            steps.append(step)
        except fk.ValidationError:
            pass
    outputs, passed = [-1, rng.integers(len(values))][: rng.integers(1, 3)], rng.integers(1, len(inputs) + 1)

    def body(*arguments):
        traced = [*arguments, *inputs[passed:]]
        for function, places, others, options in steps:
            traced.append(function(*[traced[at] for at in places], *others, **options))
        return tuple(traced[at] for at in outputs)

    for result, at in zip(fk.fuse(body)(*inputs[:passed]), outputs, strict=True):
        assert fk.TensorInfo.of(result).quantization == fk.TensorInfo.of(values[at]).quantization
        assert_same(codes(result), codes(values[at]), str(steps))


seeds = given(st.integers(0, 2**32))
test_random_expressions = settings(max_examples=12)(seeds(fused_equals_unfused))
test_random_expressions_at_length = pytest.mark.full(settings(max_examples=4000)(seeds(fused_equals_unfused)))


def test_no_temporaries(rng):
    (fg, bg), alpha = (rng.integers(0, 256, (2, 500, 600, 3), np.uint8), rng.integers(0, 256, (500, 600, 1), np.uint8))
    out = blend(fg, bg, alpha, out=np.empty_like(fg))
    assert_same(out, blend.__wrapped__(fg, bg, alpha))
    assert peak_bytes(lambda: blend(fg, bg, alpha, out=out)) < 10_000
    assert_same(blend(fg, bg, alpha, out=fg), out)


@pytest.mark.parametrize("small", [(), (3,), (5000, 1), (1, 1)])
@pytest.mark.parametrize("position", [0, 1])
def test_results_of_different_shapes(rng, small, position):
    x, y = (rng.integers(-99, 99, shape, np.int16) for shape in ((5000, 3), small))

    def body(x, y):
        return (x * y, y + 1)[:: 1 if position else -1]

    expected = body(x, y)
    outs = tuple(guarded(blank(np.shape(each), "int16"), "end") for each in expected)
    fk.fuse(body)(x, y, out=outs)
    for out, result in zip(outs, expected, strict=True):
        assert_same(out, np.asarray(result))


def test_a_smaller_result_in_place():
    x, y = np.ones((50, 70), np.int16), np.arange(70, dtype=np.int16)
    product, _ = fk.fuse(lambda x, y: (x * y, y + 1))(x, y, out=(None, y))
    assert (product == np.arange(70)).all()
    assert_same(y, np.arange(1, 71, dtype=np.int16))


def test_operators():
    x, y = np.float32([-2, -0.5, 0, 3]), np.float32([1, 2, 3, 4])

    def body(x, y, where):
        inside = (x > -1) & ~(x == 0) | (y >= 4)
        return where(inside, -x / y + np.float32(2) * abs(x), 1 - y[...] if where is np.where else 1 - y)

    assert_same(fk.fuse(body)(x, y, fk.where), body(x, y, np.where))
    assert_same(fk.fuse(lambda x: y * x - (y < x))(x), y * x - (y < x))


def test_out_is_that_of_the_last_call():
    square = fk.fuse(lambda x: (x + 250) * x)
    assert_same(square(A, out=np.empty(6, np.int16)), (A + np.int16(250)) * A)
    t, out = fk.QTensor(A, U8), fk.QTensor(np.empty(6, np.int8), S8)
    assert_same(fk.fuse(lambda t: t * t)(t, out=out).data, fk.mul(t, t, quantization=S8, dtype=np.int8).data)
    a, b = A.copy(), A[::-1].copy()
    assert fk.fuse(lambda a, b: (b, a))(a, b, out=(a, b))[0] is a
    assert (a.tolist(), b.tolist()) == (A[::-1].tolist(), A.tolist())


def test_numbers_are_run_time_parameters():
    scaled = fk.fuse(lambda x, gain, *, offset=0: x * (gain / 2) + offset)
    x = np.float32([1, 2])
    assert scaled(x, 3).tolist() == [1.5, 3]
    before = compilation_count()
    assert scaled(x, gain=5.0, offset=1).tolist() == [3.5, 6]
    assert np.signbit(scaled(x, -0.0, offset=-0.0)).all() and not np.signbit(scaled(x, 0.0, offset=0.0)).any()
    assert compilation_count() == before


def test_captured_values_are_always_current(monkeypatch):
    cell, weights, large = 2, np.full(6, 2, np.uint8), np.full(9000, 2, np.uint8)
    settings, table, module = types.SimpleNamespace(gain=2), {"gain": 2}, types.ModuleType("module")
    module.gain = 2

    def helper(x):
        return x * GAIN

    inner = fk.fuse(helper)
    bodies = [
        lambda x: x * GAIN,
        lambda x: x * cell,
        lambda x: x * weights,
        lambda x: x * int(weights[0]),
        lambda x: x * fk.add(weights, 0),
        lambda x: x * large[:6].copy(),
        lambda x: x * settings.gain,
        lambda x: x * table["gain"],
        lambda x: x * module.gain,
        lambda x, w=weights: x * w.max(),
        lambda x: [x * GAIN for _ in range(1)][0],  # noqa: RUF015
        lambda x: helper(x),
        lambda x: inner(x),
    ]
    functions, kernels = list(map(fk.fuse, bodies)), []
    for function in functions:
        kernels.append(function.kernel())
        kernels[-1].configure(fk.TensorInfo.of(A), dst=None)
    for gain in 2, 2, 3, 3, 2:
        cell = weights[:] = large[:] = settings.gain = table["gain"] = module.gain = gain
        monkeypatch.setitem(globals(), "GAIN", gain)
        for function, kernel in zip(functions, kernels, strict=True):
            assert_same(function(A), A * np.uint8(gain))
            assert_same(kernel.run(A), A * np.uint8(gain))


def test_a_capture_that_is_also_the_argument():
    first, other = np.int16([1, 2]), np.int16([10, 30])
    change = fk.fuse(lambda x: x - first)
    for x in first, first, other, first, other:
        assert_same(change(x), x - first)


def test_changes_that_rebind_no_name(monkeypatch):
    class Mode(enum.Enum):
        LOUD = 1

    class Number(np.int64):
        pass

    def recoded(x):
        return x * 2

    def positional(x, gain=2):
        return x * gain

    def keyword(x, *, gain=2):
        return x * gain

    record, whole, number = np.zeros(1, [("gain", int)])[0], np.zeros(2, int), Number(0)
    part, code = whole[1:], {2: recoded.__code__, 3: (lambda x: x * 3).__code__}
    bodies = [
        recoded,
        positional,
        keyword,
        lambda x: recoded(x),
        lambda x: positional(x),
        lambda x: keyword(x),
        lambda x: x * int(record["gain"]),
        lambda x: x * Mode.LOUD.gain,
        lambda x: x * number.gain,
        lambda x: x * int(part.base[0]),
        lambda x: x * len(positional.__doc__),
        lambda x: x * math.tau,
        lambda x: x * BUILTIN_GAIN,  # noqa: F821
    ]
    functions = list(map(fk.fuse, bodies))
    given = fk.fuse(lambda x, record: x * int(record["gain"]))
    for gain in 2, 2, 3, 3, 2:
        recoded.__code__, positional.__defaults__, positional.__doc__ = code[gain], (gain,), "." * gain
        keyword.__kwdefaults__["gain"] = record["gain"] = Mode.LOUD.gain = number.gain = whole[0] = gain
        with monkeypatch.context() as patch:
            patch.setattr(math, "tau", gain)
            patch.setattr(builtins, "BUILTIN_GAIN", gain, raising=False)
            for at, function in enumerate([*functions, lambda x: given(x, record)]):
                assert_same(function(A), A * np.uint8(gain), f"body {at}")


def test_an_unchanged_simple_body_is_skipped():
    weights = np.full(6, 2, np.uint8)
    function = fk.fuse(lambda x: fk.mul(fk.cast(x, np.int16) * weights, GAIN, rounding=fk.RoundingPolicy.FLOOR))
    function(A)
    called = []
    sys.setprofile(lambda frame, *_: called.append(frame.f_code))
    try:
        function(A)
    finally:
        sys.setprofile(None)
    assert called and function.__wrapped__.__code__ not in called


def test_calls_of_every_form_in_any_order(rng):
    function = fk.fuse(lambda x, y=1, z=0: x * y + z)
    x, out = np.arange(6, dtype=np.int16), np.empty(7, np.int16)

    def overlapping():
        out[:6] = x
        return function(out[:6], x, out=out[1:])

    forms = [
        (lambda: function(x), x),
        (lambda: function(x, x), x * x),
        (lambda: function(x, 3), x * 3),
        (lambda: function(x, z=x), x + x),
        (lambda: function(x, x, x), x * x + x),
        (lambda: function(x, x, out=out[:6]), x * x),
        (lambda: function(x, x, out=(out[:6],)), x * x),
        (lambda: function(x, x, out=out[1:])[:3], (x * x)[:3]),
        (overlapping, x * x),
    ]
    for at in rng.integers(len(forms), size=300):
        assert_same(forms[at][0](), forms[at][1])


def test_a_body_may_ask_for_shapes_and_types():
    mean = fk.fuse(lambda x: fk.cast(fk.cast(x, np.float32) / x.shape[0], x.dtype))
    assert_same(mean(A * 6), A)
    assert_same(mean(np.int16([4, 8])), np.int16([2, 4]))


def test_a_body_may_ask_about_values_from_a_packed_tensor(rng):
    x = rng.standard_normal((2, 64), np.float32)
    t = fk.quantize(x, "int4")

    @fk.fuse
    def body(t, x):
        product = t * x
        assert (t.shape, t.dtype, product.dtype, product.quantization) == (x.shape, "int4", np.float32, None)
        return product / product.shape[-1]

    assert_same(body(t, x), np.asarray(t) * x / 64)


def test_as_a_method():
    class Amplifier:
        gain = 2

        @fk.fuse
        def apply(self, x):
            return x * self.gain

    amplifier = Amplifier()
    assert_same(amplifier.apply(A), A * 2)
    amplifier.gain = 3
    assert_same(amplifier.apply(A), A * 3)


def test_as_a_kernel(rng):
    fg, bg, alpha = rng.integers(0, 256, (3, 40, 50), np.uint8)
    info, out = fk.TensorInfo.of(fg), np.zeros_like(fg)
    assert blend.kernel.validate(info, info, info, info)
    assert not blend.kernel.validate(info, info)
    assert not blend.kernel.validate(info, info, fk.TensorInfo(7, "uint8"))
    kernel = blend.kernel()
    kernel.configure(info, info, info, info)
    kernel = pickle.loads(pickle.dumps(kernel))
    for part in range(3):
        kernel.run_op(fk.TensorPack(fg, bg, alpha, dst=out), kernel.window.split_window(0, part, 3), fk.ThreadInfo())
    assert_same(out, blend(fg, bg, alpha))
    kernel.configure(info, info, 255)
    assert_same(kernel.run(fg, bg), fg)
    assert_same(kernel.run(fg, bg, 0, out), bg)


def test_a_kernel_makes_the_configured_results():
    x, info = np.uint8([200, 3]), fk.TensorInfo(1, "uint8")
    kernel = fk.fuse(lambda a: a * a).kernel()
    kernel.configure(info, fk.TensorInfo(1, "int32"))
    assert_same(kernel.run(x), np.int32([40000, 9]))
    kernel = fk.fuse(lambda a: (a * a, a + a, a)).kernel()
    kernel.configure(info, tuple(fk.TensorInfo(1, name) for name in ("int32", "int16", "float32")))
    for outs in (), (np.empty(2, np.int32), None, None):
        expected = np.int32([40000, 9]), np.int16([400, 6]), np.float32(x)
        for result, wanted in zip(kernel.run(x, *outs), expected, strict=True):
            assert_same(result, wanted)
    kernel = fk.fuse(lambda t: t * t).kernel()
    kernel.configure(fk.TensorInfo(1, "uint8", U8), fk.TensorInfo(1, "int8", S8))
    t = fk.QTensor(x, U8)
    assert_same(codes(kernel.run(t)), fk.mul(t, t, quantization=S8, dtype=np.int8).data)


def test_a_kernel_sees_the_shapes_that_it_runs_on():
    weights = np.float32([1, 2])
    mean, weighted = fk.fuse(lambda a: a / a.shape[-1]).kernel(), fk.fuse(lambda a: a * weights).kernel()
    for kernel in mean, weighted:
        kernel.configure(fk.TensorInfo(2, "float32"))
    for size in 4, 2, 8, 8:
        x = weights = np.arange(size, dtype=np.float32)
        assert_same(mean.run(x), x / size)
        assert_same(weighted.run(x), x * x)


def test_a_window_that_a_capture_has_outdated_is_refused():
    gain, x = 2, np.ones((4, 6), np.float32)
    kernel = fk.fuse(lambda a: a * gain).kernel()
    kernel.configure(fk.TensorInfo.of(x))
    gain = x[0].copy()
    with pytest.raises(fk.ValidationError, match="configure again"):
        kernel.run_op(fk.TensorPack(x, dst=x), kernel.window.split_window(0, 0, 6))


def test_a_chain_on_one_byte_is_one_look_up():
    kernel = fk.fuse(lambda x: fk.quantize(fk.tanh(fk.cast(x, np.float32) * 0.02 - 1), U8)).kernel()
    kernel.configure(fk.TensorInfo(999, "uint8"))
    assert "steps: load:u8 lookup:u8\n" in kernel.explain()


def too_long(x):
    while True:
        x = x + 1


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda x: x if x > 0 else -x, "np.where"),
        (lambda x: max(x, 0), "np.maximum"),
        (np.log10, r"np.log\(x\) / np.log\(10\)"),
        (lambda x: x.std(), "np.mean"),
        (lambda x: np.cumsum(x), "np.cumsum does not fuse"),
        (lambda x: np.sum(x, where=x > 0), "unexpected keyword argument 'where'"),
        (lambda x: np.add(x, 1, dtype=float), "takes no dtype"),
        (lambda x: np.add.accumulate(x), "does not fuse"),
        (lambda x: np.asarray(x), "cannot become a NumPy array"),
        (lambda x: np.where(x), "all three"),
        (lambda x: x @ [[1], [2]], "6 channels, but its matrix is for 2"),
        (lambda x: x @ [[1], [2, 3]], "different lengths"),
        (lambda x: fk.sort(x)[0], "outside the fused function"),
        (lambda x: fk.calibrate(x), "calibrate does not fuse"),
        (lambda x: x[[0, 1]], "no arrays or lists"),
        (lambda x: fk.abs(x, out=A), "return the value"),
        (lambda x: None, "returned a NoneType"),
        (too_long, "at most 1024 operations"),
    ],
)
def test_refusals_say_what_to_write(body, advice):
    with pytest.raises(fk.ValidationError, match=advice):
        fk.fuse(body)(A)


def test_the_longest_chain():
    def body(x):
        for _ in range(128):
            x = fk.mul(fk.add(x, 3), x, overflow="wrap")
        return x

    x = np.arange(100, dtype=np.int32)
    assert_same(fk.fuse(body)(x), body(x))
