"""Views whose slices, widths or extents come with each call.

Extents are data to a plan, so such a number reaches it as one: of an operand, or else of a *ruler*, an array without
memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from fastk.core.arrays import Array
from fastk.ir.sizes import Facts
from fastk.kernels.steps import View
from fastk.kernels.views.nodes import Node

_BYTE = bytes(1)


def ruler(*extents: int) -> Array:
    return np.ndarray(extents, np.uint8, _BYTE, strides=(0,) * len(extents))


@dataclass(frozen=True)
class Given:
    """The extent of an operand along `axis`, plus `offset`."""

    operand: int
    axis: int
    offset: int


@dataclass(frozen=True)
class WithGiven(View):
    """A view of the first operand, which has `Given`s among its numbers."""

    view: Any

    def node(self, operands: Sequence[Node], facts: Facts) -> Any:
        def sized(item: Any) -> Any:
            if isinstance(item, Given):
                return operands[item.operand].shape[item.axis] + item.offset
            return tuple(map(sized, item)) if type(item) is tuple else item

        view = replace(self.view, **{each.name: sized(getattr(self.view, each.name)) for each in fields(self.view)})
        return view.node(operands[:1], facts)
