"""Importing the parts of fastk that need an optional package."""

import importlib
from functools import cache
from types import ModuleType

#: Optional package -> the extra that installs it.
_EXTRAS = {"torch": "torch", "safetensors": "files", "dask": "dask"}


@cache
def interop(name: str) -> ModuleType:
    """The module `fastk.interop.<name>`, or an `ImportError` that says what to install."""
    try:
        return importlib.import_module(f"fastk.interop.{name}")
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        raise type(error)(
            f"this needs {package}, which did not import ({error}); install fastk with its extra, "
            f"fastk-kernels[{_EXTRAS[package]}]",
            name=package,
        ) from error
