"""Programs that no public function is made of yet run on the same loops: sums, later passes, indices and groups."""

import re
import sys
import types

import numpy as np
import pytest

import fastk as fk
from fastk.core.operators import FUNCTIONS
from fastk.ir.lane import I64
from fastk.ir.reducer import Reducer, row_state
from fastk.ir.vec import Vec
from fastk.kernels.function import Function
from fastk.kernels.function_kernel import KERNELS
from fastk.kernels.operation import OPERATIONS, Operation, loaded
from fastk.runtime.work import Work
from tests import samples
from tests.layouts import LAYOUTS, assert_same, place
from tests.processes import ROOT

SUM = Reducer(lambda a, b: [a[0] + b[0]], lambda lanes: [0])


class Spread(Operation):
    """Three passes: a row's sum, the sum of what follows from that, and a result for each element."""

    def describe(self, sources, dsts, options):
        (x,) = loaded(sources)
        axes, value = tuple(sorted(options.axis)), x.stored.to(I64)
        centred = value - row_state(SUM, value)[0] * 3
        result = centred + row_state(SUM, centred * Vec.index(axes))[0]
        return Work([x.info], [fk.TensorInfo(x.info.shape, "int64")], x.info.shape, [result], "reduction", reduced=axes)


@pytest.mark.parametrize("shape", [(1, 1, 1001), (7, 33, 3), (300, 5, 700)])
@pytest.mark.parametrize("axes", [(-1,), (-3,), (-2, -1), (-3, -2, -1)])
def test_passes_see_every_element_once(rng, shape, axes):
    function, x = Function(Spread(sources=("x",), options=("axis",))), samples.noise(rng, "int16", shape)
    along = [extent if axis in axes else 1 for axis, extent in enumerate(shape, -3)]
    centred = x - 3 * x.sum(axes, np.int64, keepdims=True)
    expected = centred + (centred * np.arange(np.prod(along)).reshape(along)).sum(axes, keepdims=True)
    for layout in list(LAYOUTS)[:: 1 if x.size < 9999 else 4]:
        assert_same(function.call(place(x, layout), None, axes), expected, layout)


@pytest.fixture
def recipe():
    """The module that docs/architecture.md writes."""
    module = sys.modules["recipe"] = types.ModuleType("recipe")
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text("utf-8"), re.DOTALL)[1],
        vars(module),
    )
    yield module
    for registry in OPERATIONS, FUNCTIONS, KERNELS:
        del registry["excess"]
    del sys.modules["recipe"]


def test_the_recipe_adds_an_operation(recipe):
    a, b = samples.every_pair("uint8", "uint8")
    wide, excess = a.astype(int), recipe.excess
    assert_same(excess(a, b), np.uint8(np.maximum(wide - b, 0)))
    for number in 20, 21, -300, 2.5, 7.25, 1e30:
        assert_same(excess(a, number), np.uint8(np.rint(wide - number).clip(0, 255)), str(number))
        assert_same(excess(number, a, rounding="floor"), np.uint8(np.floor(number - wide).clip(0, 255)), str(number))
    assert excess(np.uint8([9, 9]), [1, 2.5]).tolist() == [8, 6]
    assert excess(np.float16([1, 5]), 2).tolist() == [0, 3]
    t = fk.quantize([1.0, 5.0], fk.QuantizationInfo(0.5))
    assert np.asarray(excess(t, 2, quantization=t.quantization)).tolist() == [0, 3]
    assert_same(fk.fuse(lambda a, n: fk.add(excess(a, n), 1))(a, 20), fk.add(excess(a, 20), 1))
    kernel = recipe.CpuExcessKernel()
    kernel.configure(fk.TensorInfo.of(a), 20, None, "wrap")
    assert_same(kernel.run(a), excess(a, 20))
    assert not kernel.validate(fk.TensorInfo.of(a), 20, overflow="other")
