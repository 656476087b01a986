"""No sequence of calls and changes makes a cache answer for something else."""

import types
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import fastk as fk
from tests.layouts import assert_same, blank, place
from tests.reference import floating, integer

# Few of each, so that calls often differ from an earlier one in a single respect. All shapes end in 3 or 6.
dtypes = st.sampled_from(["int16", "float32"])
shapes = st.sampled_from([(3,), (6,), (2, 3), (6, 3), (3, 6), (0, 3), (50, 6)])
layouts = st.sampled_from(["dense", "dense", "transposed", "padded", "reversed", "byte_swapped"])
numbers = st.sampled_from([2, 2.0, 3, 0, 0.0, -0.0, 0.5, -1.5, 0.1, np.float32(0.1), Fraction(1, 4)])
scales = st.sampled_from([1, 1.0, 0.5, 0.25, 1 / 255])
operations = st.sampled_from(["add", "sub", "mul"])
outs = st.sampled_from([None, "dense", "transposed", "in place"])
gains = st.sampled_from([2, 3, 5])
KERNELS = {"add": fk.CpuAddKernel, "sub": fk.CpuSubKernel, "mul": fk.CpuMulKernel}
OFFSET = 0


def answer(name, a, b, dtype, **options):
    if np.dtype(dtype).kind == "f":
        return np.asarray(floating.binary(name, a, b, dtype, **options))
    return np.asarray(integer.binary(name, a, b, np.dtype(dtype), **options))


class Calls(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.rng, self.history = np.random.default_rng(0), []
        self.kernels, self.fused_kernels = {}, {}
        gain, row, holder = 2, np.int16([1, 2, 3]), types.SimpleNamespace(gain=2)
        record, table = np.ones(1, [("gain", int)])[0], {"gain": 2}

        def helper(x, by=2):
            return x * by

        def rebind(new_gain, new_row):
            nonlocal gain, row
            gain, row = new_gain, new_row

        inner = fk.fuse(lambda x: x * gain)
        self.captures = types.SimpleNamespace(
            holder=holder, record=record, table=table, helper=helper, rebind=rebind, row=lambda: row
        )
        # On small int16 values these mean the same to NumPy.
        self.bodies = [
            (lambda x: x * gain + OFFSET, None),
            (lambda x: x - row, None),
            (lambda x: x * int(row[0]), None),
            (lambda x: x * holder.gain, None),
            (lambda x: x * int(record["gain"]), None),
            (lambda x: x * table["gain"], None),
            (lambda x: helper(x) + 1, None),
            (lambda x: x * x.shape[0], None),
            (lambda x: inner(x) - row, lambda x: x * gain - row),
        ]
        self.fused = [fk.fuse(body) for body, _ in self.bodies]

    def teardown(self):
        globals()["OFFSET"] = 0
        fk.set_num_threads(None)

    def array(self, shape, dtype, layout="dense"):
        return place(self.rng.integers(-99, 99, shape).astype(dtype), layout)

    def do(self, step):
        """Twice, since the second call takes the cached way. It may come again after any change."""
        self.history.append(step)
        step()
        step()

    def out_for(self, a, out):
        return a if out == "in place" else out and self.array(a.shape, a.dtype.name, out)

    def uncached(self, at, x):
        body, plain = self.bodies[at]
        return (plain or body)(x.astype(np.int16))

    @precondition(lambda self: self.history)
    @rule(count=st.integers(1, 8))
    def repeat(self, count):
        for step in self.history[-count:]:
            step()

    @rule(
        name=operations,
        dtype=dtypes,
        shape=shapes,
        layout=layouts,
        others=st.lists(numbers | st.sampled_from(["array", "row"]), min_size=1, max_size=3),
        scale=scales,
        out=outs,
    )
    def call(self, name, dtype, shape, layout, others, scale, out):
        options = {"scale": scale} if name == "mul" else {}

        def step():
            for other in others:
                a = self.array(shape, dtype, layout)
                b = self.array(shape[-1:] if other == "row" else shape, dtype) if isinstance(other, str) else other
                expected = answer(name, a.astype(dtype), b, dtype, **options)
                assert_same(getattr(fk, name)(a, b, out=self.out_for(a, out), **options), expected)

        self.do(step)

    @rule(shape=shapes, scale=st.sampled_from([0.5, 2.0]), point=st.sampled_from([0, 7]), per_row=st.booleans())
    def quantize(self, shape, scale, point, per_row):
        def step():
            x = self.array(shape, "float32")
            steps = scale * 2.0 ** self.rng.integers(0, 2, shape[-1]) if per_row else scale
            t = fk.quantize(x, fk.QuantizationInfo(steps, point, -1 if per_row else None), np.int8)
            assert_same(t.data, np.clip(np.rint(x / steps) + point, -128, 127).astype(np.int8))
            assert_same(fk.dequantize(t), ((t.data.astype(int) - point) * steps).astype(np.float32))

        self.do(step)

    @rule(shape=shapes.filter(all), layout=layouts, axis=st.sampled_from([None, 0, -1]), keepdims=st.booleans())
    def order(self, shape, layout, axis, keepdims):
        def step():
            x = self.array(shape, "int16", layout)
            assert_same(fk.max(x, axis, keepdims=keepdims), np.asarray(x.max(axis, keepdims=keepdims)))
            assert_same(fk.sort(x, axis)[1], x.argsort(axis, kind="stable"))

        self.do(step)

    @rule(layout=st.sampled_from(["dense", "transposed"]))
    def call_on_enough_for_threads(self, layout):
        x = self.array((600, 700), "int16", layout)
        assert np.array_equal(fk.add(x, x), x + x) and fk.argmax(x) == x.argmax()

    @rule(count=st.sampled_from([1, 2, None]))
    def set_threads(self, count):
        fk.set_num_threads(count)

    @rule(rows=st.sampled_from([1, 2, 40]), layout=layouts, out=outs, on_capture=st.booleans())
    def call_fused(self, rows, layout, out, on_capture):
        def step():
            for at, function in enumerate(self.fused):
                x = self.captures.row() if on_capture else self.array((rows, 3), "int16", layout)
                expected = self.uncached(at, x)
                assert_same(function(x, out=None if on_capture else self.out_for(x, out)), expected, f"body {at}")

        self.do(step)

    @rule(
        what=st.sampled_from(["cell", "global", "row", "contents", "attribute", "record", "item", "default", "code"]),
        gain=gains,
    )
    def change_a_capture(self, what, gain):
        captures = self.captures
        match what:
            case "cell":
                captures.rebind(gain, captures.row())
            case "global":
                globals()["OFFSET"] = gain
            case "row":
                captures.rebind(2, np.int16([gain, 1, 0][: 1 if gain == 5 else 3]))
            case "contents":
                captures.row()[0] = gain
            case "attribute":
                captures.holder.gain = gain
            case "record":
                captures.record["gain"] = gain
            case "item":
                captures.table["gain"] = gain
            case "default":
                captures.helper.__defaults__ = (gain,)
            case "code":
                captures.helper.__code__ = ((lambda x, by: x + by) if gain == 3 else (lambda x, by: x * by)).__code__
        self.repeat(4)

    @rule(name=operations, shape=shapes, result=st.sampled_from(["int16", "int8"]), number=numbers, scale=scales)
    def configure(self, name, shape, result, number, scale):
        kernel = self.kernels[name][0] if name in self.kernels else KERNELS[name]()
        options = {"scale": scale} if name == "mul" else {}
        kernel.configure(fk.TensorInfo(shape, "int16"), number, fk.TensorInfo(shape, result), **options)
        self.kernels[name] = kernel, shape, result, number, options

    @precondition(lambda self: self.kernels)
    @rule(shape=shapes, layout=layouts, anew=numbers)
    def run(self, shape, layout, anew):
        def step():
            for name, (kernel, configured, result, number, options) in self.kernels.items():
                x = self.array(shape, "int16", layout)
                assert_same(kernel.run(x, anew), answer(name, x.astype("int16"), anew, result, **options))
                assert_same(kernel.run(x), answer(name, x.astype("int16"), number, result, **options))
                x, out = self.array(configured, "int16"), blank(configured, result)
                for part in range(2):
                    kernel.run_op(fk.TensorPack(x, dst=out), kernel.window.split_window(0, part, 2))
                assert_same(out, answer(name, x, number, result, **options))

        self.do(step)

    @rule(at=st.integers(0, 8), rows=st.sampled_from([1, 2, 40]), result=st.sampled_from(["int16", "int32"]))
    def configure_fused(self, at, rows, result):
        kernel = self.fused_kernels[at][0] if at in self.fused_kernels else self.fused[at].kernel()
        kernel.configure(fk.TensorInfo((rows, 3), "int16"), fk.TensorInfo((rows, 3), result))
        self.fused_kernels[at] = kernel, rows, result

    @precondition(lambda self: self.fused_kernels)
    @rule(rows=st.sampled_from([1, 2, 40]), layout=layouts)
    def run_fused(self, rows, layout):
        def step():
            for at, (kernel, configured, result) in self.fused_kernels.items():
                x = self.array((rows, 3), "int16", layout)
                assert_same(kernel.run(x), self.uncached(at, x).astype(result), f"body {at}")
                x, out = self.array((configured, 3), "int16"), blank((configured, 3), result)
                kernel.schedule(fk.TensorPack(x, dst=out))
                assert_same(out, self.uncached(at, x).astype(result), f"body {at}")

        self.do(step)


@pytest.mark.parametrize("examples", [12, pytest.param(500, marks=pytest.mark.full)])
def test_random_sequences(examples):
    run_state_machine_as_test(seed(1)(Calls), settings=settings(max_examples=examples, stateful_step_count=40))
