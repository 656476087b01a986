"""The schema strings of ExecuTorch's and PyTorch's out-variant operators."""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from fastk.core.status import ValidationError

MAX_LENGTH = 4096
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
#: Its groups are the namespace, the name, the overload, the arguments and the returns.
_SCHEMA = re.compile(rf"({_NAME})::({_NAME})(?:\.({_NAME}))? ?\((.*)\) ?-> ?(.+)")
#: Its groups are the type, the alias of an output, a list's brackets, the question mark, the name and the default.
_ARGUMENT = re.compile(rf"({_NAME})(?:\(([a-z])!\))?(\[[0-9]*\])?(\?)? ({_NAME})(?: ?= ?(.+))?")
_INTEGERS, _REALS = (int, np.integer), (int, float, np.integer, np.floating)
_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (),
    "Scalar": (*_REALS, complex, np.complexfloating, np.bool_),
    "float": _REALS,
    "int": _INTEGERS,
    "SymInt": _INTEGERS,
    "bool": (bool, np.bool_),
    "str": (str,),
}
#: The default of an argument that has none.
REQUIRED: Any = object()


class Argument(NamedTuple):
    name: str
    type: str
    #: The letter by which an output is returned; empty for an input.
    alias: str
    is_list: bool
    is_optional: bool
    default: Any
    text: str

    def checked(self, value: Any) -> Any:
        """`value` as the body receives it. Tensors are checked later."""
        if value is REQUIRED or (value is None and not self.is_optional):
            raise ValidationError(f"{self.name} is missing; the schema has `{self.text}`")
        if value is None or self.type == "Tensor":
            return value
        items = value if self.is_list else [value]
        if not isinstance(items, list | tuple) or not all(isinstance(item, _TYPES[self.type]) for item in items):
            raise ValidationError(f"{self.name} is a {type(value).__name__}, but the schema has `{self.text}`")
        items = [float(item) if self.type == "float" else item for item in items]
        return tuple(items) if self.is_list else items[0]


class Schema(NamedTuple):
    namespace: str
    name: str
    overload: str
    inputs: tuple[Argument, ...]
    #: How many of the inputs come before the `*`.
    positional: int
    outputs: tuple[Argument, ...]
    returns: str

    @property
    def full_name(self) -> str:
        return f"{self.namespace}::{self.name}" + (f".{self.overload}" if self.overload else "")

    def signature(self, *, with_outputs: bool) -> str:
        """The arguments and returns of the out form, or of the functional form, which returns new tensors."""
        texts = [argument.text for argument in (self.inputs + self.outputs if with_outputs else self.inputs)]
        if len(texts) > self.positional:
            texts.insert(self.positional, "*")
        new = "Tensor" if len(self.outputs) == 1 else f"({', '.join(['Tensor'] * len(self.outputs))})"
        return f"({', '.join(texts)}) -> {self.returns if with_outputs else new}"


def parsed(text: object) -> Schema:
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise ValidationError(f"schema must be a string of at most {MAX_LENGTH} characters")
    try:
        return _parsed(" ".join(text.split()))
    except (ValueError, RecursionError, OverflowError) as error:
        raise ValidationError(
            f"schema {text!r} is malformed: {error}; write it like "
            "'my_ops::mul4.out(Tensor input, *, Tensor(a!) output) -> Tensor(a!)'"
        ) from None


def _parsed(text: str) -> Schema:
    whole = _SCHEMA.fullmatch(text)
    if not whole:
        raise ValueError("it needs namespace::name.overload(arguments) -> returns")
    namespace, name, overload, listed, given_returns = whole.groups("")
    items = [item.strip() for item in re.split(r",(?![^\[]*\])", listed)]  # Commas in brackets do not count.
    if items.count("*") != 1:
        raise ValueError("it needs one * before the outputs")
    arguments = [_argument(item) for item in items if item != "*"]
    inputs = tuple([each for each in arguments if not each.alias])
    outputs = tuple([each for each in arguments if each.alias])
    if not outputs or arguments != [*inputs, *outputs] or items.index("*") > len(inputs):
        raise ValueError("its outputs, written Tensor(a!), must come last and after the *")
    if len({each.name for each in arguments}) < len(arguments) or len({each.alias for each in outputs}) < len(outputs):
        raise ValueError("it uses a name or an alias twice")
    returned = ", ".join(f"Tensor({each.alias}!)" for each in outputs)
    spelled = re.sub(rf"(?<=!\)) {_NAME}", "", given_returns).replace(" ", "")  # The returns may have names.
    if spelled not in ("()", f"({returned})".replace(" ", ""), returned):
        raise ValueError(f"it must return its outputs, {returned}")
    returns = returned if len(outputs) == 1 else f"({returned})"
    return Schema(namespace, name, overload, inputs, items.index("*"), outputs, returns)


def _argument(text: str) -> Argument:
    found = _ARGUMENT.fullmatch(text)
    if not found or found[1] not in _TYPES:
        raise ValueError(f"{text!r} is not a type and a name; the types are {', '.join(_TYPES)}")
    type, alias, brackets, question, name, default = found.groups("")
    is_odd_output = alias and (type != "Tensor" or question or default)
    is_odd_tensor = type == "Tensor" and (brackets or default not in ("", "None"))
    if is_odd_output or is_odd_tensor:
        raise ValueError(f"{text!r} is not supported; a tensor is Tensor, Tensor? or the output Tensor(a!)")
    argument = Argument(name, type, alias, bool(brackets), bool(question), REQUIRED, text)
    return argument._replace(default=argument.checked(_literal(default))) if default else argument


def _literal(text: str) -> Any:
    """The value of a default. It is read as JSON, which needs double quotes, and a digit after a number's point."""
    constants = {"None": None, "True": True, "False": False}
    if text in constants:
        return constants[text]
    return json.loads(re.sub(r"\.(?![0-9])(?!.*\")", ".0", text.replace("'", '"')))
