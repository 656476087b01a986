"""configure, validate, run and run_op."""

import inspect
import pickle

import numpy as np
import pytest

import fastk as fk
from fastk.core.operators import FUNCTIONS
from fastk.jit.codegen.engine import compilation_count
from fastk.kernels.function_kernel import KERNELS
from tests.catalogue import CALLS, codes
from tests.layouts import assert_padding_untouched, assert_same, place

Info, Q = fk.TensorInfo, fk.QuantizationInfo(0.5, 3)
A = np.arange(60, dtype=np.uint8).reshape(6, 10)


@pytest.fixture
def kernel():
    kernel = fk.CpuMulKernel()
    kernel.configure(
        Info.of(A),
        Info.of(A[0]),
        Info(A.shape, fk.DataType.U8),
        1 / 255,
        fk.ConvertPolicy.SATURATE,
        fk.RoundingPolicy.TO_ZERO,
    )
    return kernel


def expected(a, b):
    return (a.astype(int) * b // 255).astype(np.uint8)


def test_every_kernel_and_function_is_public():
    for name, kernel in KERNELS.items():
        assert getattr(fk, kernel().name()) is kernel and kernel.__name__ in fk.__all__
        assert name in fk.__all__ or name == "complex_mul"


def test_run_takes_any_shape_and_changes_nothing(kernel):
    window, dst, out = kernel.window, kernel.dst, np.empty_like(A)
    assert window == fk.Window((0, 10), (0, 6)) and dst == Info((6, 10), "U8")
    assert kernel.run(A, A[0], out) is kernel.run(A, A[0], out=out) is out
    assert_same(out, expected(A, A[0]))
    assert_same(kernel.run(A.T, A[:, 0]), expected(A.T, A[:, 0]))
    assert kernel.run(A[:0], A[:0]).shape == (0, 10)
    kernel.window.shift(0, 5)
    assert (kernel.window, kernel.dst) == (window, dst)


def test_qnnpacks_clamp(rng):
    kernel = fk.CpuClampKernel()
    kernel.configure(Info((1, 91), "uint8"), None, 20, 200)
    for batch in 0, 1, 3, 70:
        source, out = (
            rng.integers(0, 256, (batch, 129), np.uint8)[:, :91],
            place(np.zeros((batch, 91), np.uint8), "padded"),
        )
        assert_same(kernel.run(source, out), source.clip(20, 200))
        assert_padding_untouched(out)


def test_dense_operands_merge_and_split_over_x():
    kernel = fk.CpuAbsKernel()
    kernel.configure(Info((400, 50, 60), "int8"))
    assert (kernel.window, kernel.get_split_dimension_hint()) == (fk.Window((0, 1_200_000)), fk.Window.DimX)
    elements = kernel.get_mws(fk.CPUInfo.get(), thread_count=2)
    kernel.configure(Info((400, 50, 60), "int8", strides=(4000, 60, 1)))
    assert (kernel.window, kernel.get_split_dimension_hint()) == (fk.Window((0, 3000), (0, 400)), fk.Window.DimY)
    assert 0.5 < kernel.get_mws(fk.CPUInfo.get(), 2) * 3000 / elements < 2


def test_numbers_are_given_in_place_or_left_out():
    kernel, out = fk.CpuSubKernel(), np.empty_like(A)
    kernel.configure(100, Info.of(A))
    for result in kernel.run(A), kernel.run(A, out), kernel.run(100, A), kernel.run(100, A, out):
        assert_same(result, 100 - A)
    assert_same(kernel.run(70, A), 70 - A)


def test_plain_arrays_are_the_codes_of_a_quantized_type():
    kernel, info = fk.CpuAddKernel(), Info(A.shape, fk.DataType.QASYMM8, Q)
    kernel.configure(info, info, info)
    out, t = np.empty_like(A), fk.QTensor(A, Q)
    assert kernel.run(A, t, out) is out
    assert_same(out, fk.add(t, t, quantization=Q).data)
    assert kernel.run(A, A).quantization == Q
    with pytest.raises(fk.ValidationError, match="src2 has QuantizationInfo"):
        kernel.run(A, fk.QTensor(A, fk.QuantizationInfo(1)), out)


def test_a_window_with_steps(kernel):
    out = np.full_like(A, 99)
    kernel.run_op(fk.TensorPack(A, A[0], dst=out), fk.Window((1, 10, 3), (2, 6, 2)), fk.ThreadInfo())
    wanted = np.full_like(A, 99)
    wanted[2::2, 1::3] = expected(A, A[0])[2::2, 1::3]
    assert_same(out, wanted)


def test_misuse_writes_nothing(kernel):
    memory = np.full(61, 77, np.uint8)
    out = memory[1:].reshape(6, 10)
    pack, window = fk.TensorPack(A, A[0], dst=out), kernel.window
    for call, message in (
        (lambda: kernel.run(A.astype(np.int8), A, out), "src1 is int8"),
        (lambda: kernel.run(fk.QTensor(A, Q), A, out), "src1 is quantized"),
        (lambda: kernel.run(A), "got 1 tensors"),
        (lambda: kernel.run(A, A, out, out), "got 4 tensors"),
        (lambda: kernel.run_op(fk.TensorPack(A, A, dst=out), window), "src2 has shape"),
        (lambda: kernel.run_op(fk.TensorPack(A[::-1], A[0], dst=out), window), "strides"),
        (lambda: kernel.run_op(fk.TensorPack(A, A[0], dst=None), window), "no dst"),
        (lambda: kernel.run_op(fk.TensorPack(memory[:-1].reshape(6, 10), A[0], dst=out), window), "overlaps"),
        (lambda: kernel.run_op(fk.TensorPack(A, out[0], dst=out), window), "overlaps"),
        (lambda: kernel.run_op(pack, fk.Window((0, 11), (0, 6))), "window dimension 0"),
        (lambda: kernel.run_op(pack, fk.Window((0, 10), (-1, 6))), "window dimension 1"),
        (lambda: kernel.run_op(pack, fk.Window((0, 10), (0, 6), (0, 2))), "window dimension 2"),
        (lambda: kernel.run_op(pack, fk.Window((0, 10, 3))), "multiple of its step"),
        (lambda: kernel.run_op(fk.TensorPack(A, A[0], dst=np.zeros((6, 10), ">u2")), window), "byte-swapped"),
        (lambda: kernel.run_op(pack, None), "Window"),
        (lambda: kernel.run_op((A, A, out), window), "TensorPack"),
        (lambda: fk.CpuMulKernel().run(A, A, out), "not configured"),
        (lambda: fk.CpuMulKernel().run_op(pack, window), "not configured"),
        (lambda: fk.CpuMulKernel().window, "not configured"),
        (lambda: fk.CpuComplexMulKernel().configure(Info.of(A), Info.of(A)), "complex"),
        (lambda: kernel.configure(A, A), "TensorInfo.of"),
    ):
        with pytest.raises(fk.ValidationError, match=message):
            call()
    assert (memory == 77).all() and kernel.window == window


def test_new_values_and_shapes_compile_nothing():
    def use(size, scale, zero_point):
        x, q = np.ones(size, np.float32), fk.QuantizationInfo(scale, zero_point)
        t, a = fk.quantize(x, q), np.ones(size, np.uint8)
        (fk.add(fk.mul(t, t, quantization=q), t, quantization=q), fk.clamp(x, -scale, scale), fk.mul(x, x, scale=scale))
        (fk.mul(a, a, scale=2**-zero_point), fk.mul(a, scale), fk.sigmoid(t, quantization=q), fk.add(a, zero_point))

    use(100, 0.3, 2)
    before = compilation_count()
    use(7001, 1.7, 5)
    assert compilation_count() == before


@pytest.mark.parametrize("call", {call.kernel: call for call in CALLS}.values(), ids=str)
@pytest.mark.sampled(5)
def test_kernels_pickle_and_explain(rng, call):
    tensors = call.tensors(rng, [(4, 9)] * len(call.sources))
    kernel = call.configured(tensors)
    copy = pickle.loads(pickle.dumps(kernel))
    assert (copy.name(), copy.window, copy.dst) == (kernel.name(), kernel.window, kernel.dst)
    first, second = (
        each[0] if isinstance(each, tuple) else each for each in (kernel.run(*tensors), copy.run(*tensors))
    )
    assert_same(codes(first), codes(second))
    assert all(word in kernel.explain() for word in (kernel.name(), "window", "threads", "ret"))


def test_functions_keep_their_sources_order_of_axes():
    assert fk.abs(A.T).flags.f_contiguous and fk.mul(A.T, A[:, 0]).flags.f_contiguous
    assert fk.mul(A.T, A.T.copy()).flags.c_contiguous


def test_each_result_that_is_left_out_is_as_configured():
    kernel, x = fk.CpuMinMaxKernel(), np.uint8([7, 200, 9])
    kernel.configure(fk.TensorInfo(2, "uint8"), (fk.TensorInfo((), "int16"), fk.TensorInfo((), "float32")))
    for outs in (), (np.empty((), np.int16), None), (None, np.empty((), np.float32)):
        assert [(each.dtype.name, each.item()) for each in kernel.run(x, *outs)] == [("int16", 7), ("float32", 200)]


@pytest.mark.parametrize("name", KERNELS)
def test_signatures_follow_the_function(name):
    kernel, function = KERNELS[name], inspect.signature(FUNCTIONS[name]).parameters
    _, *parameters = inspect.signature(kernel.configure).parameters.values()
    assert list(inspect.signature(kernel.validate).parameters.values()) == parameters
    options = parameters[len(kernel.operation.sources) + 1 :]
    assert {each.name for each in options} == set(kernel.operation.options) - {
        "dtype",
        "quantization",
        "method",
        "tensor_scale",
    }
    assert all(each.default == function[each.name].default for each in options)


@pytest.mark.parametrize("on_instance", [False, True])
def test_overridden_hooks_decide_the_split(threads, on_instance):
    asked = []

    class Split(fk.CpuAddKernel):
        def get_split_dimension_hint(self):
            asked.append("dimension")
            return fk.Window.DimX

        def get_mws(self, platform=None, thread_count=None):
            asked.append(thread_count)
            return workload

    threads(2)
    kernel, out = fk.CpuAddKernel() if on_instance else Split(), np.zeros_like(A)
    kernel.configure(Info.of(A), Info.of(A[0]))
    if on_instance:
        kernel.get_mws, kernel.get_split_dimension_hint = Split().get_mws, Split().get_split_dimension_hint
    for workload, count in (5, 2), (6, 1):  # noqa: B007 (the hook reads it)
        assert f"split over dimension 0\nthreads: {count} of 2" in kernel.explain()
        for run in lambda: kernel.run(A, A[0], out=out), lambda: kernel.schedule(fk.TensorPack(A, A[0], dst=out)):
            out[...], asked[:] = 0, []
            run()
            assert asked == ["dimension", 2] and (out == A + A[0]).all()


class Invert(fk.Kernel):
    def configure(self, src):
        self.window, self.calls = fk.Window((0, src.shape[1]), (0, src.shape[0])), []

    def run_op(self, tensors, window, info):
        part = slice(*window.y), slice(*window.x)
        tensors.dst[part] = 255 - tensors.sources[0][part]
        self.calls.append((window.x[:2], window.y[:2], info.num_threads))


class Counting:
    def run_op(self, tensors, window, info):
        self.windows.append(window.y[:2])
        super().run_op(tensors, window, info)


class CountingAdd(Counting, fk.CpuAddKernel):
    pass


@fk.fuse
def added(a, b):
    return a + b


class CountingFused(Counting, added.kernel):
    pass


@pytest.mark.parametrize(
    ("hints", "hooks", "wanted"),
    [
        (None, {}, [((0, 10), (0, 3), 2), ((0, 10), (3, 6), 2)]),
        (fk.Hints(0, "dynamic", 3), {}, [((0, 4), (0, 6), 2), ((4, 7), (0, 6), 2), ((7, 10), (0, 6), 2)]),
        (None, {"get_split_dimension_hint": lambda: 0}, [((0, 5), (0, 6), 2), ((5, 10), (0, 6), 2)]),
        (None, {"get_mws": lambda *_: 4}, [((0, 10), (0, 6), 1)]),
        (None, {"is_parallelisable": lambda: False}, [((0, 10), (0, 6), 1)]),
        (None, {"window": fk.Window((0, 0))}, []),
    ],
)
def test_a_users_own_kernel_is_scheduled(threads, hints, hooks, wanted):
    threads(2)
    kernel, out = Invert(), np.zeros_like(A)
    kernel.configure(Info.of(A))
    for hook in hooks.items():
        setattr(kernel, *hook)
    kernel.schedule(fk.TensorPack(A, dst=out), hints)
    assert sorted(kernel.calls) == wanted
    assert_same(out, 255 - A if wanted else 0 * A)


def test_a_users_own_kernel_reports_errors(threads):
    threads(2)
    kernel = Invert()
    assert Invert.validate(Info.of(A)) and not Invert.validate(Info.of(A[0]))
    with pytest.raises(fk.ValidationError, match="no window"):
        kernel.run(A, A)
    kernel.configure(Info.of(A))
    with pytest.raises(ValueError, match="broadcast"):  # Only the second thread's rows are too few.
        kernel.run(A[:5], out=np.zeros_like(A))


@pytest.mark.parametrize("cls", [CountingAdd, CountingFused])
def test_an_overridden_run_op_is_called_for_each_window(threads, cls):
    threads(2)
    kernel, out = cls(), np.zeros_like(A)
    kernel.windows = []
    kernel.configure(Info.of(A), Info.of(A[0]))
    kernel = pickle.loads(pickle.dumps(kernel))
    kernel.schedule(fk.TensorPack(A, A[0], dst=out), fk.Hints(1, "dynamic", 3))
    assert_same(out, A + A[0])
    assert_same(kernel.run(A, A[0]), A + A[0])
    assert sorted(kernel.windows) == [(0, 2), (0, 3), (2, 4), (3, 6), (4, 6)]
    with pytest.raises(fk.ValidationError, match="configure again"):
        kernel.run(A[:2], A[0])


def test_a_window_that_is_set_limits_the_work(kernel):
    kernel.window, out = fk.Window((0, 10), (2, 4)), np.zeros_like(A)
    kernel.schedule(fk.TensorPack(A, A[0], dst=out))
    assert_same(out, expected(A, A[0]) * np.uint8([0, 0, 1, 1, 0, 0])[:, None])
    assert_same(kernel.run(A, A[0]), out)


def test_keywords_agree():
    x, q = np.float32([[1.5, 2.5, -0.5]]), fk.QuantizationInfo(0.5, 3)
    assert_same(fk.cast(x, dtype=np.int8), fk.cast(x, dtype_or_format=np.int8))
    t = fk.quantize(x, quantization=q)
    assert t.data.tolist() == fk.quantize(x, q=q).data.tolist() == [[6, 8, 2]]
    with pytest.raises(fk.ValidationError, match="two names"):
        fk.quantize(x, q, q=q)
    whole = fk.QuantizationInfo(1, 3)
    assert fk.requantize(t, quantization=whole, rounding="floor").data.tolist() == [[4, 5, 2]]
    assert fk.requantize(t, q=whole, rounding="ceil").data.tolist() == [[5, 6, 3]]
    assert fk.dot(x, x[0], keepdims=True).tolist() == [[8.75]]
