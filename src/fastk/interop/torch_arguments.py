"""The arguments of `torch.ops.fastk.fake_quantize` as text.

A graph can hold only text, numbers and tensors, and an exported one must mean the same in another process. The text is
a JSON list of four items, and exported programs store it, so it must stay readable:

1. What `q` is: a list of a `QuantizationInfo`'s arguments, a scheme's name, a dict of a scheme's fields, or `null`.
2. The name of `dtype`, or `null`.
3. The options `rounding` and `method`.
4. The name of a format or a float type, if that is `q` itself or the type of its scheme's codes.
"""

import json
from functools import lru_cache
from typing import Any

from fastk.core.data_type import DataType, ElementType, Format, element_type
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.formats.posit import Posit
from fastk.formats.registry import get_format
from fastk.quantization.fake import target_of
from fastk.quantization.schemes.named import SCHEMES
from fastk.quantization.schemes.scheme import Scheme
from fastk.system.loading import constant_when_traced


def as_text(q: Any, dtype: Any, rounding: Any, method: Any) -> str:
    """`torch.compile` traces this. An object that the compiled function made can be passed on only by its fields."""
    if isinstance(q, Scheme) and _is_made_while_tracing(q):
        return _as_text(None, dtype, rounding, method, **q.fields)
    return _as_text(q.name if isinstance(q, Posit) else q, dtype, rounding, method)


@constant_when_traced
def _is_made_while_tracing(q: object) -> bool:
    """Such an object has its attributes only in the compiler's records."""
    return not vars(q)


@constant_when_traced
def _as_text(q: Any, dtype: Any, rounding: Any, method: Any, **fields: Any) -> str:
    """Any `fields` make a scheme that takes the place of `q`."""
    target = Scheme(**fields) if fields else target_of(q)
    format: ElementType | None = None
    if isinstance(target, QuantizationInfo):
        codes = target.code_type and str(target.code_type)
        described: Any = [target.scale, target.zero_point, target.axis, target.block_size, codes]
    elif isinstance(target, Scheme):
        described = target.name if SCHEMES.get(target.name or "") == target else target.fields
        if isinstance(target.code_type, Format):
            described, format = described | {"code_type": None}, target.code_type
    else:
        described, format = None, target
    if format and get_format(str(format)) is not format:
        raise ValidationError(f"the format {format} has been registered again since; use the current one")
    options = {"rounding": rounding, "method": method}
    arguments = [described, None if dtype is None else element_type(dtype), options, format and str(format)]
    return json.dumps(arguments, default=lambda value: str(value) if isinstance(value, DataType) else value.tolist())


def from_text(text: str) -> tuple[Any, Any, dict[str, Any]]:
    """`q`, `dtype` and the options. A format is looked up each time, since it may have been registered again."""
    _, dtype, options, format = _parsed(text)
    return _target(text, format and get_format(format)), dtype, options


def has_mask(text: str) -> bool:
    """Whether the gradient stops outside the range of the codes, as it does for a `QuantizationInfo`."""
    return isinstance(_parsed(text)[0], QuantizationInfo)


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Any:
    described, *others = json.loads(text)
    return QuantizationInfo(*described) if isinstance(described, list) else described, *others


@lru_cache(maxsize=256)
def _target(text: str, format: Any) -> Any:
    described = _parsed(text)[0]
    if isinstance(described, dict):
        return Scheme(**described | {"code_type": described["code_type"] or format})
    return format if described is None else described
