"""Every operation, as a row: its name, its operands, its arithmetic for each kind of type, its options."""

import operator
from collections.abc import Callable

from fastk.arithmetic import conventions, floating, integer, quantized, transcendental
from fastk.core.data_type import DataType, Kind
from fastk.formats.codec import compute_lane
from fastk.jit.lane import F32, F64, Lane
from fastk.jit.vec import Vec
from fastk.kernels.conversions import Cast, Dequantize, Quantize, Requantize, exact_lane
from fastk.kernels.elementwise import Elementwise, Product
from fastk.kernels.evaluation import Request, float_lane
from fastk.kernels.selections import Comparison, Lookup, Where

INTEGER, FLOAT, COMPLEX, QUANTIZED = Kind
_ONE, _TWO, _POLICIES = ("x",), ("a", "b"), ("overflow", "rounding")

MUL = Product(
    "mul",
    _TWO,
    {INTEGER: integer.mul, FLOAT: floating.mul, COMPLEX: floating.complex_mul, QUANTIZED: quantized.mul},
    ("scale", *_POLICIES, "convention"),
    conventions.MUL,
)
COMPLEX_MUL = Elementwise("complex_mul", _TWO, {COMPLEX: floating.complex_mul}, ("scale",))
ADD = Elementwise(
    "add",
    _TWO,
    {INTEGER: integer.add, FLOAT: operator.add, COMPLEX: floating.complex_add, QUANTIZED: quantized.add},
    (*_POLICIES, "convention"),
    conventions.ADD,
)
SUB = Elementwise(
    "sub",
    _TWO,
    {INTEGER: integer.sub, FLOAT: operator.sub, COMPLEX: floating.complex_sub, QUANTIZED: quantized.sub},
    (*_POLICIES, "convention"),
)
DIV = Elementwise("div", _TWO, {INTEGER: integer.div, FLOAT: floating.div}, ("scale", *_POLICIES))
MINIMUM = Elementwise(
    "minimum",
    _TWO,
    {INTEGER: integer.minimum, FLOAT: Vec.minimum, QUANTIZED: quantized.minimum},
    _POLICIES,
    selects=True,
)
MAXIMUM = Elementwise(
    "maximum",
    _TWO,
    {INTEGER: integer.maximum, FLOAT: Vec.maximum, QUANTIZED: quantized.maximum},
    _POLICIES,
    selects=True,
)
CLAMP = Elementwise(
    "clamp",
    _ONE,
    {INTEGER: integer.clamp, FLOAT: floating.clamp, QUANTIZED: quantized.clamp},
    ("min", "max"),
    selects=True,
    keeps_quantization=True,
)
ABS = Elementwise("abs", _ONE, {INTEGER: integer.absolute, FLOAT: abs})
CONJ = Elementwise("conj", _ONE, {INTEGER: integer.identity, FLOAT: floating.identity, COMPLEX: floating.conj})


def _lane_of_approximation(request: Request) -> Lane:
    """Only a float32 result has a bound in ulp. Narrower ones are the float64 result, rounded once."""
    return float_lane(request) if request.result.data_type is DataType.F32 else F64


def _lane_of_root(request: Request) -> Lane:
    """float32 has over twice the precision of every narrower float, so its root rounds as the exact one does."""
    element = request.result.data_type
    is_narrow = element.kind is FLOAT and request.types == [element] and compute_lane(element) == F32
    return F32 if is_narrow else _lane_of_approximation(request)


SQRT = Elementwise("sqrt", _ONE, {FLOAT: Vec.sqrt}, float_lane=_lane_of_root)
EXP = Elementwise("exp", _ONE, {FLOAT: transcendental.exp}, float_lane=_lane_of_approximation)
LOG = Elementwise("log", _ONE, {FLOAT: transcendental.log}, float_lane=_lane_of_approximation)
SIGMOID = Elementwise("sigmoid", _ONE, {FLOAT: transcendental.sigmoid}, float_lane=_lane_of_approximation)
TANH = Elementwise("tanh", _ONE, {FLOAT: transcendental.tanh}, float_lane=_lane_of_approximation)

CAST = Cast(
    "cast",
    _ONE,
    {INTEGER: integer.identity, FLOAT: floating.identity, COMPLEX: floating.identity, QUANTIZED: quantized.requantize},
    (*_POLICIES, "saturate"),
    selects=True,
    float_lane=exact_lane,
)
QUANTIZE = Quantize("quantize", _ONE, {}, ("convention", "rounding"), conventions.QUANTIZE)
DEQUANTIZE = Dequantize("dequantize", ("t",))
REQUANTIZE = Requantize("requantize", ("t",), {}, ("scale", "convention"), conventions.REQUANTIZE)
LUT = Lookup("lut", _ONE, {}, ("table",), cast=CAST)
WHERE = Where("where", ("condition", "x", "y"), CAST.functions, keeps_quantization=True, cast=CAST)


def _comparison(name: str, relation: Callable[..., Vec], of_complex: Callable[..., Vec] | None = None) -> Comparison:
    return Comparison(name, _TWO, {FLOAT: relation} | ({COMPLEX: of_complex} if of_complex else {}), cast=CAST)


LESS = _comparison("less", operator.lt)
LESS_EQUAL = _comparison("less_equal", operator.le)
GREATER = _comparison("greater", operator.gt)
GREATER_EQUAL = _comparison("greater_equal", operator.ge)
EQUAL = _comparison("equal", Vec.equal, floating.complex_equal)
NOT_EQUAL = _comparison("not_equal", Vec.not_equal, lambda a, b: ~floating.complex_equal(a, b))
