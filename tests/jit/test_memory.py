"""Every kernel gives its dense result in any layout, window or overlap, and stays inside its operands."""

import itertools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastk as fk
from fastk.runtime import profile
from tests.catalogue import CALLS, codes, tensor
from tests.layouts import FILL, LAYOUTS, assert_padding_untouched, assert_same, blank, guarded, place

NATIVE = [name for name in LAYOUTS if name != "byte_swapped"]


def each(results):
    return results if isinstance(results, tuple) else (results,)


def random_shape(rng):
    extents = [1, 2, 3, 3, 4, 5, 8, 17, 31, 64, 70, 131, 900, 2100]
    while np.prod(shape := rng.choice(extents, rng.integers(1, 5))) > 60_000:
        pass
    return tuple(map(int, shape))


def somewhere(rng, values):
    """`values` in a random layout, against a protected page."""
    return guarded(place(values, rng.choice(NATIVE)), rng.choice(["start", "end"]))


def any_layout(call, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    shapes = [shape, *[tuple(n if rng.random() < 0.8 else 1 for n in shape) for _ in call.sources[1:]]]
    if call.options.get("convention") == "torch":  # Its add broadcasts only to rows of whole vectors.
        shapes = [shape] * len(shapes)
    if call.kernel == "dot":
        shapes = [(*each[:-1], shape[-1]) for each in shapes]
    dense = call.tensors(rng, [shapes[at] for at in rng.permutation(len(shapes))])
    expected = [codes(result) for result in each(call.configured(dense).run(*dense))]
    sources = [tensor(type, somewhere(rng, codes(x))) for type, x in zip(call.sources, dense, strict=True)]
    outs = [somewhere(rng, blank(result.shape or 1, result.dtype)).reshape(result.shape) for result in expected]
    first = codes(sources[0])
    if call.is_elementwise and (first.shape, first.dtype) == (shape, outs[0].dtype) and rng.random() < 0.3:
        outs = [first]
    kernel = call.configured(dense)
    if rng.random() < 0.5:
        kernel.run(*sources, *outs)
    else:
        dsts = [
            fk.TensorInfo(x.shape, x.data_type, x.quantization, out.strides)
            for x, out in zip(each(kernel.dst), outs, strict=True)
        ]
        kernel, pack = call.configured(sources, tuple(dsts)), fk.TensorPack(*sources, dst=tuple(outs))
        (across, down), counts = rng.permutation(3)[:2], rng.integers(1, 5, 2)
        for i, j in rng.permutation(list(itertools.product(*map(range, counts)))):
            kernel.run_op(pack, kernel.window.split_window(across, i, counts[0]).split_window(down, j, counts[1]))
    for out, result in zip(outs, expected, strict=True):
        assert_same(out, result, f"{call} {shape}")
        assert_padding_untouched(out)


@pytest.mark.parametrize("call", CALLS, ids=str)
@pytest.mark.sampled(90)
def test_every_call_in_some_layout(rng, call):
    any_layout(call, rng.integers(2**32))


@pytest.mark.full
@settings(max_examples=6000)
@given(st.sampled_from(CALLS), st.integers(0, 2**32))
def test_any_call_in_any_layout(call, seed):
    any_layout(call, seed)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "complex64", "complex128"])
def test_every_layout_as_source_and_result(rng, layout, dtype):
    for shape in (70, 131), (30, 41, 3), (5, 1100):
        a, b = rng.integers(0, 15, (2, *shape)).astype(dtype)
        assert_same(fk.mul(guarded(place(a, layout), "end"), b), a * b)
        for other in b, b[..., :1], b[(0,) * (b.ndim - 1)]:
            out = guarded(place(a, layout), "start")
            assert fk.mul(out, other, out=out) is out
            assert_same(out, a * other)
            assert_padding_untouched(out)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize("columns", [3, *[pytest.param(n, marks=pytest.mark.full) for n in (2, 4, 5, 7, 8, 15)], 16])
def test_short_rows_with_any_gaps(rng, dtype, columns):
    values = rng.integers(0, 99, (131, columns)).astype(dtype)
    for pitch, step in itertools.product({columns, columns + 1, 2 * columns, 2 * columns + 1}, (1, -1, 2)):
        for rows in slice(None), slice(None, None, -1):
            out = guarded(
                blank((131, max(pitch, step * columns)), dtype)[rows, : abs(step) * columns][:, ::step], "end"
            )
            assert_same(fk.abs(fk.abs(values, out=out), out=np.empty_like(values)), values)
            assert_padding_untouched(out)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "complex128"])
@pytest.mark.parametrize("channels", [2, 3, 4, 7, 16])
@pytest.mark.sampled(4)
def test_turned_images(rng, dtype, channels):
    image = rng.integers(0, 15, (70, 131, channels)).astype(dtype)
    turned = guarded(np.rot90(np.rot90(image, -1).copy()), "end")
    assert_same(fk.mul(turned, image, out=guarded(image, "end")), image * image)
    assert_same(fk.mul(image, image, out=turned), image * image)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "complex128"])
@pytest.mark.parametrize("columns", [17, 32, 47, 301, 599])
def test_many_rows_times_a_column_or_a_row(rng, dtype, columns):
    a = rng.integers(0, 15, (531, columns)).astype(dtype)
    for b in a[:, :1].copy(), a[0].copy():
        assert_same(fk.mul(guarded(a, "end"), guarded(b, "end"), out=guarded(a, "end")), a * b)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
@pytest.mark.parametrize("edge", ["start", "end"])
def test_tails_at_a_protected_page(dtype, edge):
    for length in [*range(1, 200), 1023, 4099]:
        a = guarded(np.full(length, 3, dtype), edge)
        assert_same(fk.mul(a, a, out=guarded(a, edge)), np.full(length, 9, dtype))


@pytest.mark.parametrize("total", [1, 2, 3, 7, 50])
@pytest.mark.parametrize("layout", ["dense", "padded", "transposed", "rgba"])
def test_split_windows_cover_the_work_exactly_once(total, layout):
    counts, ones = place(np.zeros((5, 37, 3), np.int16), layout), np.ones((5, 1, 3), np.int16)
    kernel = fk.CpuAddKernel()
    kernel.configure(*map(fk.TensorInfo.of, (counts, ones, counts)))
    done = 0
    for part in range(total):
        window = kernel.window.split_window(kernel.get_split_dimension_hint(), part, total)
        kernel.run_op(fk.TensorPack(counts, ones, dst=counts), window, fk.ThreadInfo(part, total))
        done += window.num_iterations_total()
        assert counts.sum() == done and counts.max() <= 1
    assert (counts == 1).all()


@pytest.mark.parametrize(
    "hints", [None, fk.Hints(0), fk.Hints(1, "dynamic"), fk.Hints(strategy="dynamic", threshold=37), fk.Hints(5)]
)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_schedules_cover_the_work_exactly_once(threads, hints, count):
    threads(count)
    counts = place(np.zeros((1021, 1031), np.float32), "padded")
    kernel = fk.CpuAddKernel()
    kernel.configure(fk.TensorInfo.of(counts), 1, fk.TensorInfo.of(counts))
    kernel.schedule(fk.TensorPack(counts, dst=counts), hints)
    assert (counts == 1).all()
    assert_padding_untouched(counts)


@given(st.data())
def test_any_overlap_reads_the_inputs_first(data):
    memory = np.arange(400, dtype=np.int16)

    def view():
        start, step = data.draw(st.integers(0, 60)), data.draw(st.sampled_from([1, 1, 2, -1]))
        square = memory[start : start + 144 * abs(step)][::step].reshape(12, 12)
        return square.T if data.draw(st.booleans()) else square

    a, b, out = view(), view()[data.draw(st.sampled_from([slice(None), 3]))], view()
    expected = a - b
    assert_same(fk.sub(a, b, out=out), expected)


def test_results_past_the_cache(rng):
    """Non-temporal stores need aligned addresses."""
    a = rng.integers(0, 15, 40_000_000, np.uint8)
    for offset, dtype in (0, "uint8"), (3, "uint8"), (1, "int16"):
        out = blank(a.shape, dtype, offset)
        assert_same(fk.mul(a, a, out=out), (a * a).astype(dtype))
        assert (out.base[: 128 + offset] == FILL).all() and (out.base[128 + offset + out.nbytes :] == FILL).all()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "complex128"])
@pytest.mark.parametrize("columns", [390, 1031])
@pytest.mark.sampled(3)
def test_padded_results_past_the_cache(rng, dtype, columns):
    """Only the middle of each row is streamed."""
    a = rng.integers(0, 15, (700, columns)).astype(dtype)
    with profile.overridden(profile.Settings(streaming_bytes=dict.fromkeys(("integer", "float", "complex"), 1))):
        for source in a, a.real.astype(np.float32):
            out = guarded(place(a, "padded"), "end")
            assert_same(fk.mul(source, source, out=out), a * a)
            assert_padding_untouched(out)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "complex64", "complex128"])
@pytest.mark.parametrize("shape", [(1021, 1031), (70, 25_000), (25_000, 70), (19, 90_001)])
@pytest.mark.sampled(6)
def test_large_transposed_operands(rng, threads, dtype, shape):
    a, b = rng.integers(0, 15, (2, *shape)).astype(dtype)
    turned = guarded(place(a, "transposed"), "end")
    for count in 1, 3:
        threads(count)
        assert_same(fk.mul(turned, b, out=guarded(b, "end")), a * b)
        assert_same(fk.mul(turned, turned[::-1], out=guarded(b, "start")), a * a[::-1])


def test_an_array_that_is_reshaped_between_runs():
    a, out = np.ones((4, 6), np.uint8), guarded(np.zeros((4, 6), np.uint8), "end")
    kernel = fk.CpuAbsKernel()
    kernel.configure(fk.TensorInfo.of(a))
    pack = fk.TensorPack(a, dst=out)
    kernel.run_op(pack, kernel.window)
    kernel.run(a, out)
    a.resize((40, 6), refcheck=False)
    for run in lambda: kernel.run_op(pack, kernel.window), lambda: kernel.run(a, out):
        with pytest.raises(fk.ValidationError, match="shape"):
            run()


def test_reconfiguring_while_running():
    kernel, stop, outcomes = fk.CpuMulKernel(), threading.Event(), set()
    a = guarded(np.full(50_000, 3, np.uint8), "end")
    kernel.configure(fk.TensorInfo.of(a), 2)

    def run():
        out = guarded(a, "end")
        while not stop.is_set():
            try:
                kernel.run_op(fk.TensorPack(a, dst=out), kernel.window)
                outcomes.add((out.min(), kernel.run(a).max()))
            except fk.ValidationError:
                pass

    workers = [threading.Thread(target=run) for _ in range(3)]
    for worker in workers:
        worker.start()
    for shape, dtype in [((900_000,), "float64"), ((70_000,), "uint8"), (a.shape, "uint8")] * 300:
        kernel.configure(fk.TensorInfo(shape, dtype), 2)
    while not outcomes:
        stop.wait(0.01)
    stop.set()
    for worker in workers:
        worker.join()
    assert outcomes == {(6, 6)}
