"""Slow, obvious definitions of fastk's results. Nothing here imports fastk."""

from tests.reference import conventions, floating, integer, minifloat, quantized

__all__ = ["conventions", "floating", "integer", "minifloat", "quantized"]
