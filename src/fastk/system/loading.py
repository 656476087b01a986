"""Importing and compiling on first use, safe from Ctrl-C, small stacks and a concurrent `fork`."""

import gc
import importlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")
Pure = TypeVar("Pure", bound=Callable[..., Any])

#: When `import fastk` began, near enough.
IMPORTED_AT = time.time()
#: Triples of functions, to run before a fork, after it in the parent, and after it in the child. Add to this only while
#: `loading`. `os.register_at_fork` would not do: called during another thread's fork, it skips the first function.
FORK_HOOKS: list[tuple[Callable[[], object], Callable[[], object], Callable[[], object]]] = []
#: For each optional package, the extra that installs it.
_EXTRAS = {"torch": "torch", "safetensors": "files", "gguf": "files", "rich": "files", "dask": "dask"}
#: The versions that are known to work. fastk uses private parts of Numba and llvmlite, so those have an upper bound.
_REQUIREMENTS = {"numba": "numba>=0.68,<0.69", "llvmlite": "llvmlite>=0.50,<0.51", "dask": "dask>=2024.8"}
_REQUIREMENTS |= {"torch": "torch>=2.13", "safetensors": "safetensors>=0.8", "gguf": "gguf>=0.19", "rich": "rich>=14"}
_STACK_BYTES = 16 << 20
_LOCK = threading.RLock()
#: Held while `threading.stack_size`, which applies to the whole process, is changed.
_SPAWNING = threading.RLock()


class _ThisThread(threading.local):
    #: How many times this thread holds `_LOCK`.
    depth = 0


_this_thread = _ThisThread()


@contextmanager
def loading() -> Iterator[None]:
    """Hold the lock for importing and compiling. A `fork` waits for it, so a child finds neither half done."""
    before = _this_thread.depth
    with _LOCK:
        try:
            _this_thread.depth = before + 1
            yield
        finally:
            _this_thread.depth = before


@contextmanager
def _without_collections() -> Iterator[None]:
    """Importing and compiling make many objects and little garbage. Searching those would take a tenth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def sheltered(function: Callable[[], Result]) -> Result:
    """Call `function` while `loading`, on a thread of its own, and wait for its result.

    LLVM needs more stack than the caller may have. An interrupted import or compilation would also leave broken
    state behind, and Ctrl-C reaches only the waiting caller.
    """
    if _this_thread.depth:
        return function()
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            with loading(), _without_collections():
                results.append(function())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="fastk-loading", daemon=False)
    if not _is_importing() and _started(thread):
        thread.join()
    else:
        run()
    if errors:
        raise errors.pop()
    return results[0]


def _is_importing() -> bool:
    """Whether the calling thread is in the middle of importing a module.

    Numba imports the module of each function that it compiles. On another thread, that would wait for ever for this
    import to end.
    """
    return any(frame.f_globals.get("__name__") == "importlib._bootstrap" for frame, _ in traceback.walk_stack(None))


def _started(thread: threading.Thread) -> bool:
    """Start `thread` with a large stack, and tell whether that was possible."""
    with _SPAWNING:
        before = threading.stack_size()
        try:
            threading.stack_size(_STACK_BYTES)
            thread.start()
        except RuntimeError:  # The interpreter is exiting, or has no threads left.
            return False
        finally:
            threading.stack_size(before)
    return True


def _before_fork() -> None:
    _LOCK.acquire()
    _SPAWNING.acquire()
    _this_thread.depth += 1
    for before, _, _ in FORK_HOOKS:
        before()


def _after_fork(*, in_child: bool) -> None:
    for _, parent_hook, child_hook in FORK_HOOKS:
        (child_hook if in_child else parent_hook)()
    _this_thread.depth -= 1
    _SPAWNING.release()
    _LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )


@cache
def imported(name: str) -> Any:
    """The module `name`. If a package is missing or unsuitable, the error says what to install."""
    try:
        return sheltered(lambda: importlib.import_module(name))
    except (ImportError, AttributeError) as error:
        lacking = getattr(error.obj, "__name__", None) if isinstance(error, AttributeError) else error.name
        package = (lacking or "").partition(".")[0]
        if package not in _REQUIREMENTS:
            raise
        if not (module := sys.modules.get(package)):
            extra = f"fastk with its extra, fastk-kernels[{_EXTRAS[package]}]" if package in _EXTRAS else package
            message = f"this needs {package}, which did not import ({error}); install {extra}"
            raise (type(error) if isinstance(error, ImportError) else ImportError)(message, name=package) from error
        raise ImportError(
            f"fastk does not support {package} {getattr(module, '__version__', '')}, which lacks something that it "
            f"uses ({error}); install '{_REQUIREMENTS[package]}', or a newer fastk",
            name=package,
        ) from error


def constant_when_traced(function: Pure) -> Pure:
    """Make `torch.compile` call `function` and keep its result as a constant, instead of tracing it.

    This is `torch.compiler.assume_constant_result`, without the import of PyTorch.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


class LazyModule:
    """A module that is imported when first used. Under `TYPE_CHECKING`, import the real one in its place."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that inspect a module's globals must not trigger the import.
            raise AttributeError(name)
        return getattr(imported(self._name), name)


class Registry(dict[str, Result]):
    """Things by name, which fastk's modules enter as they are imported. A missing name imports the modules."""

    def __missing__(self, name: str) -> Result:
        package = importlib.import_module(__name__.partition(".")[0])
        for each in [name] * (name in package.__all__) + package.__all__:
            getattr(package, each)
            if name in self:
                return self[name]
        raise KeyError(name)
