"""Turning a module of LLVM IR into machine code, or finding that code in the cache."""

import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, TypeVarTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from fastk.core.thresholds import FITTED
from fastk.jit.codegen import cache
from fastk.jit.native.internals import Symbol, symbol
from fastk.jit.numba.settings import compiler_lock
from fastk.system.cpu_info import CPUInfo
from fastk.system.loading import loading, sheltered

Result = TypeVar("Result")
Key = TypeVarTuple("Key")
#: A triple, a CPU's name and its features.
Machine: TypeAlias = tuple[str, str, str]

#: Code lives as long as the process.
_libraries: list[object] = []
#: The functions in those, by their keys in the cache.
_loaded: dict[str, Symbol] = {}
_serials = itertools.count()


class Module(NamedTuple):
    """The IR of one function. It knows each of `symbols` only by the `symbol_name` of its place."""

    function: str
    source: str
    symbols: Sequence[Symbol]


def symbol_name(place: int) -> str:
    return f"fastk_symbol_{place}"


def compilation_count() -> int:
    """How many functions this process has compiled, or loaded from the cache."""
    return len(_libraries)


def compiling(function: Callable[[], Result]) -> Result:
    """Call `function`, which uses LLVM."""
    lock = compiler_lock()

    def locked() -> Result:
        with loading(), lock or nullcontext():
            return function()

    # Inside Numba's own compiler, another thread would wait for ever.
    return locked() if lock and lock.is_locked() else sheltered(locked)


class compiled_once(Generic[*Key, Result]):
    """Memoizes a function that compiles."""

    def __init__(self, build: Callable[[*Key], Result]) -> None:
        self._build, self.__doc__ = build, build.__doc__
        self._known: dict[Hashable, Result] = {}

    def __call__(self, *key: *Key) -> Result:
        return self._known[key] if key in self._known else compiling(partial(self._built, key))

    def _built(self, key: tuple[*Key]) -> Result:
        if key not in self._known:
            self._known[key] = self._build(*key)
        return self._known[key]

    def is_ready(self, *key: *Key) -> bool:
        return key in self._known


@functools.cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()


def _has_jit_link(triple: str) -> bool:
    """LLVM's older linker may place an object's sections far apart, which only x86-64's large model tolerates."""
    return "linux" in triple or not triple.startswith("x86_64")


@functools.cache
def target_machine(triple: str, cpu: str, features: str) -> Any:
    _initialize()
    # The small model reaches a constant without first loading its address, but needs a linker that keeps it near.
    reloc, model = ("pic", "small") if _has_jit_link(triple) else ("static", "jitdefault")
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, reloc=reloc, codemodel=model, jit=True
    )


@functools.cache
def _linker(needs_jit_link: bool) -> Any:
    _initialize()
    return llvm.create_lljit_compiler(use_jit_link=needs_jit_link)


def _optimized(source: str, machine: Any) -> Any:
    """The code is already vectorized and hoisted, so a short pipeline does as well as -O3, and sooner."""
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module


@functools.cache
def _toolchain() -> str:
    """All that shapes the object file of some IR, besides the machine."""
    return cache.key_of(
        llvmlite.__version__, llvm.llvm_version_info, _has_jit_link, target_machine.__wrapped__, _optimized
    )


@functools.cache
def _surroundings() -> str:
    """All that shapes the IR of some program, besides the machine."""
    cpu = CPUInfo.get()
    caches = cpu.l1_cache_size, cpu.l2_cache_size, cpu.last_level_cache_size
    python = sys.version, object.__basicsize__, np.__version__
    return cache.key_of(cache.source_digest(), _toolchain(), python, caches, FITTED)


def _image(source: str, machine: Machine) -> tuple[str, bytes]:
    """The object file of this IR, and its key. Many programs, and many versions of fastk, have IR in common."""
    key = cache.key_of(_toolchain(), machine, source)
    if (image := cache.read(key)) is None:
        image = target_machine(*machine).emit_object(_optimized(source, target_machine(*machine)))
        cache.write(key, image)
    return key, image


def _linked(key: str, function: str, image: bytes, symbols: Sequence[Symbol], machine: Machine) -> Symbol:
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(function)
    for place, address in enumerate(symbols):
        builder.import_symbol(symbol_name(place), address)
    try:
        library = builder.link(_linker(_has_jit_link(machine[0])), f"fastk_{next(_serials)}")
    except RuntimeError as error:
        raise RuntimeError(f"fastk's code needs a symbol that this system's libraries lack: {error}") from None
    _libraries.append(library)
    _loaded[key] = Symbol(library[function], f"code {key}")
    return _loaded[key]


def _recalled(key: str, machine: Machine) -> Symbol:
    """Raises `LookupError` unless the cache has this function, and all that it calls."""
    if key in _loaded:
        return _loaded[key]
    if (entry := cache.read(key)) is None:
        raise LookupError
    function, image_key, *names = entry.decode().splitlines()
    if (image := cache.read(image_key)) is None:
        raise LookupError
    symbols = [_recalled(name[5:], machine) if name.startswith("code ") else symbol(name) for name in names]
    return _linked(key, function, image, symbols, machine)


def load(selector: object, write: Callable[[], Module], machine: Machine) -> Symbol:
    """The address of the function that `write` gives. Call it while `compiling`.

    `selector` holds all that the function depends on, besides fastk's source and the machine. The cache files under it
    the function's name, the key of its object file and the names of its symbols, so the next process writes no IR.
    """
    key = cache.key_of(_surroundings(), machine, selector)
    with suppress(LookupError):
        return _recalled(key, machine)
    function, source, symbols = write()
    image_key, image = _image(source, machine)
    if cache.folder() and cache.source_is_unchanged():
        cache.write(key, "\n".join([function, image_key, *[each.name for each in symbols]]).encode())
    return _linked(key, function, image, symbols, machine)


def assembly(source: str, machine: Machine) -> str:
    def emitted() -> str:
        return str(target_machine(*machine).emit_assembly(_optimized(source, target_machine(*machine))))

    return compiling(emitted)


def plain_assembly(source: str, machine: Machine) -> str:
    """The assembly of `source` without any optimization of its IR. It is cached too."""
    key = cache.key_of(_toolchain(), machine, source, "assembly")
    if (text := cache.read(key)) is None:
        text = compiling(lambda: target_machine(*machine).emit_assembly(llvm.parse_assembly(source))).encode()
        cache.write(key, text)
    return text.decode()
