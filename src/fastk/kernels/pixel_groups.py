"""Reading and writing the channels of dense pixels together, as one group, instead of each at a stride."""

from collections.abc import Sequence

from fastk.core.tensor_info import TensorInfo, pixel_axes
from fastk.ir.lane import U8, U16, Lane
from fastk.ir.reads import Picks, Source
from fastk.ir.vec import Vec

_LARGEST_GROUP = 4


def group_size(info: TensorInfo, picks: Picks, lane: Lane) -> int:
    """The number of channels, if `picks` takes one of a few that lie together without gaps. Otherwise 0."""
    if not picks or picks[-1][0] != -1 or lane.kind == "c":
        return 0
    count, size = info.shape[-1], info.data_type.itemsize
    is_dense = [info.byte_strides[axis] for axis in pixel_axes(info)] == [size, count * size]
    return count if is_dense and count <= _LARGEST_GROUP else 0


def _is_word(lane: Lane, count: int) -> bool:
    """Whether a pixel is one integer of 16 or 32 bits, which comes apart faster by halving than by shuffles."""
    return count in (2, 4) and lane.bits * count <= 32


class GroupReader:
    """Makes the loads of a work, and takes each channel from its pixel's group where there is one."""

    def __init__(self) -> None:
        #: The 16 bits that each unsigned byte was cut from. Widening the byte can start from those instead.
        self.widened: dict[Vec, Vec] = {}

    def load(self, source: Source, info: TensorInfo, lane: Lane) -> Vec:
        if not (count := group_size(info, source.picks, lane)):
            return Vec.load(source, lane)
        *outer, (_, channel) = source.picks
        pixels = source._replace(picks=(*outer, (-1, 0)))
        if not _is_word(lane, count):
            return Vec.load(pixels, lane._replace(members=count)).member(channel)
        word = Vec.load(pixels, Lane("u", lane.bits * count))
        if count == 4:
            word = word.high_half() if channel >= 2 else word.to(U16)
        if lane != U8:
            return (word.high_half() if channel % 2 else word.to(Lane("u", lane.bits))).view(lane)
        wide = word >> 8 if channel % 2 else word & 255
        byte = wide.to(U8)
        self.widened[byte] = wide
        return byte


def grouped(channels: Sequence[Vec]) -> Vec:
    """The one value that stores all channels of a pixel."""
    if len(channels) == 1:
        return channels[0]
    if not _is_word(channels[0].lane, len(channels)):
        return channels[0].group(*channels[1:])
    words = [each.view(Lane("u", each.lane.bits)) for each in channels]
    while len(words) > 1:
        words = list(map(Vec.join, words[::2], words[1::2]))
    return words[0]
