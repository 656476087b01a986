"""Turning a module of LLVM IR into machine code."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, Generic, TypeVar, TypeVarTuple

import llvmlite.binding as llvm

from fastk.jit.native.internals import COMPILER_LOCK
from fastk.system.loading import loading, sheltered

Result = TypeVar("Result")
Key = TypeVarTuple("Key")

#: Code lives as long as the process.
_libraries: list[object] = []


def compilation_count() -> int:
    return len(_libraries)


def compiling(function: Callable[[], Result]) -> Result:
    """Call `function`, which uses LLVM."""

    def locked() -> Result:
        with loading(), COMPILER_LOCK:
            return function()

    # Inside Numba's own compiler, another thread would wait for ever.
    return locked() if COMPILER_LOCK.is_locked() else sheltered(locked)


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


@cache
def target_machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    reloc = "static" if triple.startswith("x86_64") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, reloc=reloc, codemodel="jitdefault", jit=True
    )


@cache
def _linker(needs_jit_link: bool) -> Any:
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


def load(source: str, name: str, machine: Any) -> int:
    """The address of the function `name`. Call it while `compiling`."""
    image = machine.emit_object(_optimized(source, machine))
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(name)
    try:
        # On AArch64 the older linker may place an object's sections too far apart.
        library = builder.link(_linker(not machine.triple.startswith("x86_64")), name)
    except RuntimeError as error:
        raise RuntimeError(f"fastk's code needs a symbol that this system's libraries lack: {error}") from None
    _libraries.append(library)
    return int(library[name])


def assembly(source: str, machine: Any) -> str:
    return compiling(lambda: str(machine.emit_assembly(_optimized(source, machine))))
