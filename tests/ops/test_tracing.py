"""A fused body runs once for all ordinary variations of a call, and says so when it does not."""

import dataclasses
import math
import sys
import time
import types
from fractions import Fraction

import numpy as np
import pytest

import fastk as fk
from fastk.jit.codegen.engine import compilation_count
from fastk.runtime import planning, plans
from tests.layouts import assert_same

X = np.float32([[1, 2, 3], [4, 5, 6]])
TAPS, SETTINGS, LARGE = [1.0, 2.0, 3.0], {"gain": 2, "names": ["a"]}, np.arange(9000, dtype=np.float32)


class Limits:
    top = 4


@dataclasses.dataclass
class Mixer:
    gain: float
    name: str = "loud"

    def doubled(self, x):
        return x * self.gain * 2 if self.name == "loud" else x


def runs_of(body, call):
    """How often `call()` runs `body`, or a copy of it."""
    runs = []
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code is body.__code__ and runs.append(1))
    try:
        call()
    finally:
        sys.setprofile(None)
    return len(runs)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, g: x * (10 / np.log(10)) * np.hanning(5)[1:4].astype(np.float32) + g,
        lambda x, g: x * LARGE[:3] + sum(TAPS) * SETTINGS["gain"] + Limits.top * g,
        lambda x, g: x * math.cos(g) + max(g, 0.5) * float(np.pi) + round(g, 1),
        lambda x, g: x * np.float32(2) * np.exp(g) if g > 0 else x,
        lambda x, g: x * (X[0] * g) + fk.sub(1, g),
        lambda x, g: x * float(g) + fk.dequantize(fk.quantize(x, fk.QuantizationInfo(g, dtype=np.int16))),
        lambda x, g: fk.cast(x, np.float64) * np.float32(g),
        lambda x, g: x / x.shape[-1] * g,
    ],
)
def test_a_body_runs_once_for_new_numbers(body):
    fused = fk.fuse(body)
    fused(X, 0.1)

    def call():
        for gain in 0.2, 0.7, 1.9:
            np.testing.assert_allclose(fused(X, gain), body(X, gain), 1e-6)

    assert runs_of(body, call) == 3  # Those of the reference.


def test_objects_tuples_and_lists_as_arguments():
    def body(x, mixer, pair, matrix, activation):
        return activation(mixer.doubled(x) * pair[0] + pair[1] * matrix[1][0] + sum(matrix[0]))

    fused = fk.fuse(body)
    calls = [(X, Mixer(g), (g, 2 * g), [[g, 1.0], [3 * g, 0.0]], fk.abs) for g in (0.5, -1.25, 3.0)]
    wanted = [body(*call) for call in calls]
    fused(*calls[0])
    assert (
        runs_of(body, lambda: [assert_same(fused(*call), each) for call, each in zip(calls, wanted, strict=True)]) == 0
    )
    for call in (X, Mixer(2, "soft"), (1, 2), [[1], [2]], fk.abs), (X, Mixer(X), (1, X), [[1, 2, 3], [2]], fk.neg):
        assert_same(fused(*call), body(*call))


def test_arguments_that_are_one_object():
    fused, mixer = fk.fuse(lambda x, a, b: x if a is b else -x), Mixer(1.0)
    assert [fused(X, mixer, other)[0, 0] for other in (mixer, Mixer(1.0), mixer)] == [1, -1, 1]


def test_a_capture_that_keeps_changing_becomes_data():
    state = types.SimpleNamespace(gain=1.0, row=X[0], pair=[1.0, 2.0])

    def body(x):
        return x * state.gain + state.row * state.pair[1]

    def call():
        for gain in 2.0, 3.5, -1.0:
            state.gain, state.row, state.pair[1] = gain, X[0] * gain, gain
            assert_same(fused(X), X * gain + X[0] * gain * gain)

    fused = fk.fuse(body)
    call()
    assert runs_of(body, call) == 0


def test_captured_containers_and_large_arrays_are_current(monkeypatch):
    large, huge = LARGE.copy(), np.zeros(300_000, np.float32)
    bodies = [
        lambda x: x * TAPS,
        lambda x: x * SETTINGS["gain"] * len(SETTINGS["names"]) * len(SETTINGS),
        lambda x: x * large[1] * large[:3] * large.max(),
        lambda x: x * huge[:3] * np.sum(huge),
        lambda x: x * Limits.top,
    ]
    functions = list(map(fk.fuse, bodies))
    for step in 1, 1, 2, 2, 3:
        monkeypatch.setattr(Limits, "top", step)
        monkeypatch.setitem(SETTINGS, f"key {step}", 0)
        SETTINGS["names"][:], TAPS[0], large[:], huge[:3] = "n" * step, float(step), step, step
        for body, function in zip(bodies, functions, strict=True):
            assert_same(function(X), np.float32(body(X)))


def test_a_bodys_effects_happen_once_with_real_values():
    seen, log = [], types.SimpleNamespace(seen=[])
    captured = fk.fuse(lambda x, g: (seen.append(g), x * g)[1])
    given = fk.fuse(lambda x, g, log: (log.seen.append(g), x * g)[1])
    for gain in 2.0, 2.0, 3.0:
        captured(X, gain), given(X, gain, log)
    assert seen == log.seen == [2.0, 2.0, 3.0] and {type(each) for each in seen + log.seen} == {float}


@pytest.mark.parametrize(
    ("index", "entry", "length"),
    [
        ("uint8", "uint8", 256),
        ("uint8", "uint16", 256),
        ("int8", "float32", 256),
        ("uint16", "uint8", 4096),
        ("int16", "float64", 1001),
        ("uint8", "int16", 5),
    ],
)
def test_a_stream_of_tables_neither_compiles_nor_plans(rng, monkeypatch, index, entry, length):
    x = rng.integers(np.iinfo(index).min, min(np.iinfo(index).max, 5000), 333, index, endpoint=True)
    places = x.astype(int) + 128 if index == "int8" else x.astype(int).clip(0, length - 1)
    fused = fk.fuse(lambda x, table: fk.lut(x, table))
    kernel = fused.kernel()
    kernel.configure(fk.TensorInfo.of(x), fk.TensorInfo(length, entry))
    table = np.empty(2 * length, entry)

    def check():
        table[:] = rng.integers(0, 256, len(table)) * 127
        for function in fk.lut, fused, kernel.run:
            for each in table[:length], table[::-2]:
                assert_same(function(x, each), each[places])

    check(), check()
    before, planned = compilation_count(), []
    monkeypatch.setattr(plans, "planned", lambda *call: (planned.append(1), planning.planned(*call))[1])
    for _ in range(5):
        check()
    assert compilation_count() == before and not planned


def test_a_table_may_be_the_result():
    table = np.uint8([2, 0, 1] * 40)
    assert_same(fk.lut(table.copy(), table, out=table), np.uint8([1, 2, 0] * 40))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x, g: x * g, "ran once"),
        (lambda x, g: x * time.time(), "runs on every call, because it uses the function `time.time`"),
        (lambda x, g: x * len(range(round(g))), "again for each new value of `g`"),
        (lambda x, g: x * x.shape[0], "each new shape"),
        (lambda x, g: x - x.max(0) - x.max(1, keepdims=True), "several passes"),
    ],
)
def test_explain(body, words):
    fused = fk.fuse(body)
    assert words in fused.explain(np.tile(X, (9, 9)), 2.0)


def test_dtype_and_rounding_of_a_call():
    a, b = np.uint8([200, 3, 0]), np.uint8([101, 4, 1])
    half = fk.fuse(lambda a, b: ((a + b) * 3 / 2, a))
    assert [each.tolist() for each in half(a, b, dtype=np.int16)] == [[452, 10, 2], [200, 3, 0]]
    assert_same(half(a, b, rounding="floor")[0], np.uint8([255, 10, 1]))
    assert_same(half(a, b, dtype="float32")[0], np.float32([451.5, 10.5, 1.5]))
    assert_same(half(a, b, rounding="ceil", out=(np.empty(3, np.int16), None))[0], np.int16([452, 11, 2]))
    assert_same(fk.fuse(lambda a, b: fk.add(a, b))(a, b, dtype=np.int16), np.int16([301, 7, 1]))
    assert_same(fk.fuse(lambda x: x * 0.5)(X[0], dtype=np.uint8, rounding="ceil"), np.uint8([1, 1, 2]))
    t = fk.QTensor(b, fk.QuantizationInfo(0.5))
    assert_same(fk.fuse(lambda t: t * 3)(t, dtype=np.float32), np.float32([151.5, 6, 1.5]))
    assert_same(fk.fuse(lambda a, dtype: fk.cast(a, dtype) / 3)(a, dtype=np.int8), np.int8([42, 1, 0]))


def test_a_list_that_changes_in_place_is_read_again():
    taps, rows = [0.5] * 63, [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(99, dtype=np.float32), 63)
    for number in 1.0, 1.0, 1.0, 2, 2, -0.0, 0.0:
        taps[-1] = rows[1][2] = number
        assert_same(fk.dot(windows, taps), fk.dot(windows, np.float32(taps)))
        assert_same(fk.mul(X, rows), X * np.float32(rows))
        assert_same(fk.mul(X, tuple(rows[1])), X * np.float32(rows[1]))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_changing_gains_for_each_channel_give_the_bits_of_a_list(rng, monkeypatch, dtype):
    x, fused = rng.integers(0, 256, (50, 3)).astype(dtype), fk.fuse(lambda x, gains: x * gains)
    for gains in [*rng.uniform(0, 2, (4, 3)).tolist(), [0.1, 1, -0.0], [1e39, 0.5, 1e-50], [2, 0.0, 0.3]]:
        assert_same(fused(x, gains), fk.mul(x, gains))
    fused(x, [0.5, 0.6, 0.7])
    wanted = fk.mul(x, [0.51, 1.62, 0.73])
    monkeypatch.setattr(plans, "planned", None)
    assert_same(fused(x, [0.51, 1.62, 0.73]), wanted)


def test_an_exact_mean_takes_new_lengths_without_the_body(rng):
    def body(x):
        return x - x.mean()

    fused, x = fk.fuse(body), rng.integers(-999, 999, 300, np.int16)
    fused(x)
    assert runs_of(body, lambda: [fused(x[:length]) for length in range(100, 105)]) == 0
    assert fused(x[:101], dtype=np.int16).tolist() == [
        round(Fraction(101 * each - sum(x[:101].tolist()), 101)) for each in x[:101].tolist()
    ]
