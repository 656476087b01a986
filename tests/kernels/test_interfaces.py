"""Every way to call an operation gives the same result: function, kernel, fused, Dask and PyTorch."""

import zlib
from contextlib import suppress

import numpy as np
import pytest

import fastk as fk
from tests.catalogue import CALLS, codes, info
from tests.layouts import assert_same

SHAPES = [(5, 19), (19,), (5, 1)]
NUMBERS = [3, -0.37, np.float32(2.5), np.uint8(200), True]
SORTS = "sort", "topk"


class Case:
    """A call of the catalogue on drawn operands, of which the one at `place` may be a number instead."""

    def __init__(self, call, place=None, number=None):
        rng = np.random.default_rng(zlib.crc32(str(call).encode()))
        shapes = SHAPES[:1] * 3 if call.options.get("convention") == "torch" else SHAPES  # It does not broadcast rows.
        self.call, self.operands = call, call.tensors(rng, shapes[: len(call.sources)])
        self.kernel_class = type(call.configured(self.operands))
        if place is not None:
            self.operands[place] = number
        self.shape = np.broadcast_shapes(*[getattr(each, "shape", ()) for each in self.operands])
        self.dst = call.dst and info(call.dst, self.shape)

    def function(self, *operands, **out):
        name, options = self.call.kernel, dict(self.call.options)
        if self.dst:
            options["dtype_or_format" if name == "cast" else "dtype"] = self.dst.data_type.plain
            if self.dst.quantization:
                options["q" if name.endswith("quantize") else "quantization"] = self.dst.quantization
        return getattr(fk, name.removeprefix("complex_"))(*operands, **options, **out)

    def configured(self, kernel, **options):
        kernel.configure(*self.converted(fk.TensorInfo.of), self.dst, **options)
        return kernel

    def converted(self, convert):
        return [each if np.isscalar(each) else convert(each) for each in self.operands]


def several(results):
    return results if isinstance(results, tuple) else (results,)


def with_codes(tensor, convert):
    return convert(tensor) if isinstance(tensor, np.ndarray) else tensor.with_data(convert(tensor.data))


def blanks(results):
    return tuple(with_codes(each, lambda x: np.ones(x.shape, x.dtype)) for each in several(results))


def assert_same_results(actual, expected, way):
    for got, wanted in zip(several(actual), several(expected), strict=True):
        assert type(got) is type(wanted), way
        for name in "quantization", "format":
            assert getattr(got, name, None) == getattr(wanted, name, None), way
        assert_same(codes(got), codes(wanted), way)


def through_a_kernel(kernel, case, expected):
    yield "run", kernel.run(*case.operands)
    yield "run without its numbers", kernel.run(*[each for each in case.operands if not np.isscalar(each)])
    kernel.run(*case.operands, *(outs := blanks(expected)))
    yield "run into out", outs
    pack = fk.TensorPack(*case.operands, dst=(outs := blanks(expected)))
    for part in range(3):
        kernel.run_op(pack, kernel.window.split_window(kernel.get_split_dimension_hint(), part, 3), fk.ThreadInfo())
    yield "run_op", outs
    kernel.schedule(fk.TensorPack(*case.operands, dst=(outs := blanks(expected))))
    yield "schedule", outs


def in_memory(case, expected):
    yield "function again", case.function(*case.operands)
    if case.call.kernel not in SORTS:
        outs = blanks(expected)
        case.function(*case.operands, out=outs if len(outs) > 1 else outs[0])
        yield "function into out", outs
    yield from through_a_kernel(case.configured(case.kernel_class(), **case.call.options), case, expected)
    if case.call.kernel not in SORTS:
        fused = fk.fuse(case.function)
        yield "fused", fused(*case.operands)
        first, *rest = case.operands
        if not np.isscalar(first):
            yield "fused with captures", fk.fuse(lambda x: case.function(x, *rest))(first)
        kernel = fused.kernel()
        kernel.configure(*case.converted(fk.TensorInfo.of), dst=case.dst)
        yield from ((f"fused {way}", results) for way, results in through_a_kernel(kernel, case, expected))


def with_dask(case, expected):
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    operands = case.converted(lambda x: with_codes(x, lambda x: da.from_array(x, 4 if x.ndim == 1 else (3, 12))))
    yield "Dask", dask.compute(*several(case.function(*operands)), scheduler="sync")


def with_torch(case, expected):
    pytest.importorskip("torch")

    def convert(tensor):
        return with_codes(tensor, lambda x: x if x.dtype.name == "int4" else fk.to_torch(x))

    operands = case.converted(convert)
    yield "torch", case.function(*operands)
    yield "run on torch", case.configured(case.kernel_class(), **case.call.options).run(*operands)
    if not isinstance(expected, tuple):
        case.function(*operands, out=convert(out := blanks(expected)[0]))
        yield "torch out", out


def check(case, ways):
    expected = case.function(*case.operands)
    for way, results in ways(case, expected):
        assert_same_results(results, expected, way)


def sampled(calls, count):
    """Up to `count` calls of each operation run by default, and the others in the full suite."""
    by_name = {}
    for call in calls:
        by_name.setdefault(call.kernel, []).append(call)
    for turn, group in enumerate(by_name.values()):
        quick = {(turn * 5 + at * len(group) // count) % len(group) for at in range(count)}
        for at, call in enumerate(group):
            yield pytest.param(call, id=str(call), marks=() if at in quick else pytest.mark.full)


WAYS = pytest.mark.parametrize("ways", [in_memory, with_dask, with_torch])


@WAYS
@pytest.mark.parametrize("call", list(sampled(CALLS, 2)))
@pytest.mark.sampled(40)
def test_arrays(call, ways):
    check(Case(call), ways)


@WAYS
@pytest.mark.parametrize("call", list(sampled([call for call in CALLS if len(call.sources) > 1], 1)))
@pytest.mark.sampled(12)
def test_numbers(call, ways):
    """What the function refuses, `validate` refuses too."""
    turn = zlib.crc32(str(call).encode())
    for place in range(len(call.sources)):
        for number in NUMBERS[(turn + place) % len(NUMBERS)], NUMBERS[(turn + place + 1) % len(NUMBERS)]:
            case, is_accepted = Case(call, place, number), False
            with suppress(fk.ValidationError):
                is_accepted = case.function(*case.operands) is not None
            status = case.kernel_class.validate(*case.converted(fk.TensorInfo.of), case.dst, **call.options)
            if call.kernel == "complex_mul" and not status:  # `mul` takes real operands too.
                continue
            assert bool(status) == is_accepted, f"{number!r} at {place}"
            if is_accepted:
                check(case, ways)


@pytest.mark.parametrize("numbers", [(10, 0), [0.5, -3]])
@pytest.mark.parametrize("name", ["add", "mul", "maximum", "less"])
def test_a_sequence_of_numbers(name, numbers):
    function, x = getattr(fk, name), np.uint8([[250, 250], [3, 9]])
    expected = np.stack([function(column, number) for column, number in zip(x.T, numbers, strict=True)], 1)
    assert_same(function(x, numbers), expected)
    assert_same(fk.fuse(function)(x, numbers), expected)
    captured = fk.fuse(lambda x: function(x, numbers))
    kernel = captured.kernel()
    kernel.configure(fk.TensorInfo.of(x))
    assert_same(captured(x), expected)
    assert_same(kernel.run(x), expected)
    lazy = pytest.importorskip("dask.array").from_array(x, 1)
    assert_same(function(lazy, numbers).compute(), expected)
    assert_same(captured(lazy).compute(), expected)
    assert_same(function(pytest.importorskip("torch").from_numpy(x), numbers), expected)
