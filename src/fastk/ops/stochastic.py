"""`Rounds`: an operation that also takes `rounding="stochastic"`, with a seed."""

from collections.abc import Sequence
from typing import Any

from fastk.arithmetic.operand import Operand, OperandLike, infos_of
from fastk.arithmetic.rounding import Dither, uniform_noise
from fastk.core.operators import FUNCTIONS
from fastk.core.scalars import Variable
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.fusion.placeholder import Placeholder
from fastk.ir.lane import I64, U64
from fastk.ir.vec import Vec
from fastk.kernels import results
from fastk.kernels.elementwise import Detour, Elementwise
from fastk.kernels.function import Symbolic
from fastk.kernels.options import Options, fresh_seed, is_stochastic


class Rounds(Elementwise):
    def detour(self, sources: Sequence[Any], outs: Sequence[Any], options: dict[str, Any]) -> Detour | None:
        """A call without a seed is made again with a fresh one, and a fused function draws one on each call."""

        def seeded(sources: Sequence[Any], outs: Sequence[Any]) -> Any:
            seed: Any = fresh_seed()
            if isinstance(x := sources[0], Symbolic):
                seed = Placeholder(x.tape, x.tape.prelude.call(fresh_seed), seed)
            return self.call_with(x, outs[0], options | {"seed": seed})

        return seeded if options["seed"] is None and is_stochastic(options["rounding"]) else None

    def call_with(self, x: Any, out: Any, options: dict[str, Any]) -> Any:
        return FUNCTIONS[self.name](x, out=out, **options)

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        if is_stochastic(options.rounding):
            index = _index(results.broadcast_into([info.shape for info in infos_of(sources)], dst), options.origin)
            options = options._replace(rounding=Dither(uniform_noise(_seed(options.seed), index)))  # type: ignore[arg-type]
        return super().trace(sources, dst, options)


def _seed(seed: int | Variable) -> Vec:
    if isinstance(seed, Variable):
        return Vec.integer(seed).within(seed.position, 0, 2.0**63)
    return Vec.parameter(seed, U64)


def _index(shape: Shape, origin: tuple[Shape, Shape] | None) -> Vec:
    """Each element's index in C order. For a chunk, `origin` has its start and the shape of the whole tensor."""
    if origin is None:
        return Vec.index(tuple(range(-len(shape), 0)))
    index = Vec.constant(0, I64)
    for axis, start, extent in zip(range(-len(shape), 0), *origin, strict=True):
        index = index * Vec.parameter(extent, I64) + Vec.parameter(start, I64)
        index = index + Vec.index((axis,)) if shape[axis] != 1 else index
    return index
