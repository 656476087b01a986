"""The random numbers of stochastic rounding: a function of a seed and of an element's index, and of nothing else."""

from fastk.ir.lane import F32, I32, U32, U64
from fastk.ir.vec import Vec


def _mixed(bits: Vec) -> Vec:
    """The finalizer of MurmurHash3."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


def uniform(seed: Vec, index: Vec) -> Vec:
    """Odd multiples of 2**-24 between 0 and 1, from 64-bit integers."""
    seed, index = seed.view(U64), index.view(U64)
    first = _mixed(seed.to(U32) + 0x9E3779B9)
    second = _mixed(seed.high_half() ^ first)
    bits = _mixed(_mixed(index.to(U32) + first) ^ index.high_half() + second)
    return (bits >> 8 | 1).view(I32).to(F32) * 2.0**-24
