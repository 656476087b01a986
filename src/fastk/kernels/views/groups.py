"""Reading and writing elements that lie together, such as the channels of a pixel, as one group."""

from collections.abc import Sequence
from typing import NamedTuple

from fastk.core.tensor_info import TensorInfo, pixel_axes
from fastk.ir.access import LARGEST_PIXEL, Access, Index
from fastk.ir.graph import rewritten
from fastk.ir.lane import U8, U16, Lane
from fastk.ir.sizes import Size, constant_of
from fastk.ir.vec import Vec

#: The most elements and bytes of a group of several pixels.
_LARGEST_GROUP, _MOST_BYTES = 8, 32


class Member(NamedTuple):
    """An element's place among `size` that lie together, of which `first` reads the first."""

    first: Access
    place: int
    size: int


def member_of(access: Access, lane: Lane, info: TensorInfo | None, shape: Sequence[Size]) -> Member | None:
    """`info` describes the array of `shape`, unless that is a buffer.

    Only a buffer's groups span several pixels, since what follows an operand's last pixel may not be read.
    """
    indices, place, count = list(access.indices), 0, 1
    if lane.kind == "c" or not indices:
        return None
    if not indices[-1].terms:
        if not isinstance(shape[-1], int) or not isinstance(indices[-1].offset, int) or shape[-1] > LARGEST_PIXEL:
            return None
        place, count, indices[-1] = indices[-1].offset, shape[-1], Index()
    if info:
        size = info.data_type.itemsize
        if [info.byte_strides[axis] for axis in pixel_axes(info)] != [size, count * size]:
            return None
    elif len(indices) >= -(axis := -1 if indices[-1].terms else -2) and len(indices[axis].terms) == 1:
        step, offset = indices[axis].terms[0].step, indices[axis].offset
        if isinstance(step, int) and 1 < step <= LARGEST_PIXEL and _is_small(step * count, lane):
            phase = constant_of(offset) % step
            place, count, indices[axis] = (
                place + phase * count,
                step * count,
                indices[axis]._replace(offset=offset - phase),
            )
    return Member(Access(access.array, tuple(indices)), place, count) if count > 1 else None


def _is_small(count: int, lane: Lane) -> bool:
    return count <= _LARGEST_GROUP and count * lane.itemsize <= _MOST_BYTES


def _is_word(lane: Lane, count: int) -> bool:
    """Whether a group is one integer of 16 or 32 bits, which comes apart faster by halving than by shuffles."""
    return count in (2, 4) and lane.bits * count <= 32


def with_group_loads(values: Sequence[Vec], members: dict[Access, Member]) -> list[Vec]:
    """`values`, with the loads of `members` taken from their groups."""
    #: The 16 bits that each unsigned byte was cut from. Widening the byte can start from those instead.
    widened: dict[Vec, Vec] = {}

    def replaced(node: Vec, arguments: tuple[Vec, ...]) -> Vec | None:
        if node.op == "convert" and arguments[0] in widened and node.lane.bits > 8:
            return widened[arguments[0]].to(node.lane)
        if node.op != "load" or node.attribute not in members:
            return None
        (first, place, count), lane = members[node.attribute], node.lane
        if not _is_word(lane, count):
            return Vec.load(first, lane._replace(members=count)).member(place)
        word = Vec.load(first, Lane("u", lane.bits * count))
        if count == 4:
            word = word.high_half() if place >= 2 else word.to(U16)
        if lane != U8:
            return (word.high_half() if place % 2 else word.to(Lane("u", lane.bits))).view(lane)
        wide = word >> 8 if place % 2 else word & 255
        widened[byte := wide.to(U8)] = wide
        return byte

    return rewritten(values, replaced) if members else list(values)


def with_group_stores(
    values: Sequence[Vec], targets: Sequence[Access], members: dict[Access, Member]
) -> dict[Access, Vec]:
    """What to store at each target. The members of a group are stored together if all of them are there."""
    groups: dict[Access, dict[int, Vec]] = {}
    for value, target in zip(values, targets, strict=True):
        if member := members.get(target):
            groups.setdefault(member.first, {})[member.place] = value
    stores = {}
    for value, target in zip(values, targets, strict=True):
        if (member := members.get(target)) and len(group := groups[member.first]) == member.size:
            if not member.place:
                stores[member.first] = _grouped([group[place] for place in range(member.size)])
        else:
            stores[target] = value
    return stores


def _grouped(members: Sequence[Vec]) -> Vec:
    count, lane = len(members), members[0].lane
    if count == 1:
        return members[0]
    if _is_word(lane, count) or (count > LARGEST_PIXEL and count % 2 == 0 and lane.bits <= 16):
        words = [each.view(Lane("u", lane.bits)) for each in members]
        return _grouped(list(map(Vec.join, words[::2], words[1::2])))
    return members[0].group(*members[1:])
