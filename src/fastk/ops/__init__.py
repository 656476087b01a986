"""NumPy-style functions, fusion and custom operators."""

from fastk.core.operators import FUNCTIONS
from fastk.ops import arithmetic, conversions, selections, unary

FUNCTIONS.update(
    (name, function)
    for module in (arithmetic, conversions, selections, unary)
    for name, function in vars(module).items()
    if getattr(function, "__module__", None) == module.__name__
)
