"""Threads, forks, caches and signals, each in a process of its own."""

import ast
import pickle
import platform
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import fastk as fk
from tests import processes
from tests.processes import PRELUDE, script

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, sets a timer, or uses /proc or glibc")
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
TBB = next(Path(sys.prefix, "lib").glob("libtbb.so*"), None)
PRANGE = """
        import numba

        @numba.njit(parallel=True, nogil=True)
        def total(n):
            result = 0
            for i in numba.prange(n):
                result += i % 2
            return result
"""


@pytest.fixture(
    params=[
        "omp",
        pytest.param("workqueue", marks=pytest.mark.full),
        pytest.param("tbb", marks=[pytest.mark.full, pytest.mark.skipif(not TBB, reason="needs tbb")]),
    ]
)
def layer(request):
    libraries = {"LD_LIBRARY_PATH": str(TBB.parent)} if request.param == "tbb" else {}
    return {"NUMBA_THREADING_LAYER": request.param, **libraries}


def test_import_is_light():
    heavy = {"numba", "llvmlite", "ml_dtypes", "torch", "dask", "safetensors"}
    script(f"from fastk import *; assert not {heavy} & set(sys.modules)")


def test_a_fused_body_may_be_the_first_to_use_a_name():
    code = "import fastk as fk; print(fk.fuse(lambda x: fk.absdiff(x, 3)).explain(np.uint8([1])))"
    assert "runs on every call" not in script(code)


def test_type_checkers_see_the_same_names():
    source = ast.walk(ast.parse(Path(fk.__file__).read_text()))
    homes = {name.asname: node.module for node in source if isinstance(node, ast.ImportFrom) for name in node.names}
    assert {name: home for name, home in homes.items() if name} == fk._HOMES


@needs_linux
@pytest.mark.full
def test_any_name_may_come_first():
    """So may none, as in a worker that only unpickles a tensor."""
    tensor = pickle.dumps(fk.quantize([1.0] * 32, "q8_0"))
    script(
        f"""
        import pickle, fastk as fk
        for name in {{home: name for name, home in fk._HOMES.items()}}.values():
            in_child(lambda: getattr(fk, name))
        assert np.asarray(pickle.loads({tensor!r}) * 2).shape == (32,)
        """
    )


@pytest.mark.parametrize("count", [1, 2])
def test_other_threads_run_during_a_call(layer, count):
    """With such an interval, only a call that releases the GIL lets the other thread in."""
    code = f"""
        import threading
        import numpy as np
        import fastk as fk

        fk.set_num_threads({count})
        x, started, seen = np.ones(4_000_000, np.float32), threading.Event(), []
        out = fk.tanh(x, out=fk.tanh(x))
        threading.Thread(target=lambda: seen.append(started.wait())).start()
        sys.setswitchinterval(1000)
        started.set()
        for _ in range(2000):
            if not seen:
                fk.tanh(x, out=out)
        assert seen
    """
    script(code, **layer)


def test_the_default_thread_count():
    code = "import fastk; print(fastk.get_num_threads())"
    assert script(code, OMP_NUM_THREADS="1") == script(code, NUMBA_NUM_THREADS="1") == "1\n"
    if sys.platform == "linux":
        assert script(f"os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); {code}", OMP_NUM_THREADS="9") == "1\n"


def test_threads_start_once_they_pay_and_rest_after_a_loss():
    code = """
        import fastk as fk
        from fastk.runtime import threads
        x = np.ones(1 << 20, np.float32)
        kernel = fk.CpuExpKernel()
        kernel.configure(fk.TensorInfo.of(x))
        fk.add(x, x), kernel.run(x)
        assert "numba" not in sys.modules
        if fk.get_num_threads() > 1:
            calls = next(count for count in range(10**5) if fk.exp(x) is None or threads.layer)
            assert 0.2e9 < calls * kernel.estimated_cost < 1e9
            threads._team.words[threads._CREDIT] = -16_000_000  # As after waiting that long for a worker.
            assert [bool(threads.team_for(50_000_000)) for _ in range(4)] == [False, False, True, True]
    """
    script(code)


@pytest.mark.full
def test_a_worker_that_comes_late_costs_credit():
    """The second row's window stalls, as it would if its thread had no CPU."""
    code = """
        import fastk as fk
        from fastk.runtime import threads
        fk.set_num_threads(2)
        spin = fk.vectorize(lambda n: sum([np.sin(n + i) for i in range(int(n))]))
        x = np.zeros((64, 4096))
        spin(x)
        x[-1, -1] = 3e6
        threads._team.words[threads._CREDIT] = 1_000_000
        spin(x)
        assert threads._team.words[threads._CREDIT] < 0 and not threads.team_for(20_000)
    """
    script(code, NUMBA_NUM_THREADS="2")


@needs_linux
def test_no_more_threads_start_than_were_asked_for():
    code = """
        import time, numba, fastk as fk
        before = len(os.listdir("/proc/self/task"))
        fk.set_num_threads(3)
        check()
        assert numba.get_num_threads() == 9
        for _ in range(100):  # The thread that compiled takes a moment to leave the list.
            time.sleep(0.1 * (len(os.listdir("/proc/self/task")) - before > 2))
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert script(code, NUMBA_NUM_THREADS="9", NUMBA_THREADING_LAYER="omp", OPENBLAS_NUM_THREADS="1") == "2\n"


def test_large_calls_use_threads_beside_pythons_own(layer):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import fastk as fk

        fk.set_num_threads(2)
        kernel = fk.CpuExpKernel()
        kernel.configure(fk.TensorInfo(1 << 24, np.float32))
        assert "threads: 2 of 2" in kernel.explain()
        check()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, [3_000_000] * 8))
    """
    script(code, NUMBA_NUM_THREADS="2", **layer)


@needs_linux
def test_threads_and_forks(layer):
    script(
        """
        import multiprocessing
        from concurrent.futures import ThreadPoolExecutor
        import fastk as fk

        def work(index):
            a = np.full(500_000, 3, ["uint8", "int16", "float32", "int64"][index % 4])
            kernel = fk.CpuMulKernel()
            kernel.configure(fk.TensorInfo.of(a), fk.TensorInfo.of(a), None, index + 1)
            assert all((kernel.run(a, a) == 9 * (index + 1)).all() for _ in range(20))
            check()

        in_child(check)
        with ThreadPoolExecutor(8) as pool:
            results = pool.map(work, range(16))
            for _ in range(4):
                in_child(check)
            list(results)
        check()
        in_child(check)
        multiprocessing.set_start_method("fork")
        with multiprocessing.Pool(2) as pool:
            pool.map(check, [3_000_000] * 4)
        check()
        """,
        **layer,
    )


@needs_linux
@pytest.mark.full
def test_a_users_prange_after_a_fork_and_beside_ours(layer):
    script(
        PRANGE
        + """
        check()
        total.compile("int64(int64)")
        def in_the_child():
            assert total(1000) == 500
            check()
        in_child(in_the_child)
        thread = threading.Thread(target=lambda: [total(3_000_000) for _ in range(300)])
        thread.start()
        while thread.is_alive():
            check()
        """,
        **layer,
    )


@pytest.mark.full
@needs_linux
def test_first_import_in_a_forked_child(layer):
    script(PRANGE + "\n        total(1000)\n        in_child(check)", **layer)


@pytest.mark.full
@needs_torch
@pytest.mark.parametrize("first", ["pass", "check()"])
@needs_linux
def test_beside_torch(layer, first):
    script(
        f"""
        {first}
        import torch
        torch.set_num_threads(1)
        check()
        assert torch.get_num_threads() == 1
        torch.set_num_threads(2)
        check()
        def in_the_child():
            assert torch.ones(3_000_000).exp().min() > 2
            check()
        in_child(in_the_child)

        def collate(batch):
            check()
            return batch[0]
        assert list(torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=collate)) == [0, 1, 2, 3]
        check()
        """,
        **layer,
    )


def test_with_numbas_jit_disabled():
    script(
        """
        import fastk as fk
        check()
        halves = fk.register_format("halves", 8, lambda bits: bits / 2, lambda x: int(2 * x))
        assert fk.cast([1.5], halves).data == 3
        """,
        NUMBA_DISABLE_JIT="1",
    )


@pytest.mark.full
def test_cold_and_truncated_caches(tmp_path):
    for _ in range(2):
        racing = [processes.start("-c", PRELUDE + "check()", NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(8)]
        list(map(processes.finish, racing))
        files = list(tmp_path.rglob("*.nb?"))
        assert files or fk.get_num_threads() == 1
        for file in files:
            file.write_bytes(file.read_bytes()[:100])


@pytest.mark.full
@needs_linux
def test_nowhere_to_write(tmp_path):
    """Files stand where the cache folders would go, which stops root too."""
    package = shutil.copytree(
        Path(fk.__file__).parent, tmp_path / "fastk", ignore=shutil.ignore_patterns("__pycache__")
    )
    for path in tmp_path / "home", *[each.parent / "__pycache__" for each in package.rglob("__init__.py")]:
        path.touch()
    home = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), str(tmp_path / "home"))
    assert str(package) in script("check(); import fastk; print(fastk.__file__)", PYTHONPATH=str(tmp_path), **home)


@needs_linux
def test_ctrl_c():
    script(
        """
        import itertools, signal, traceback
        import fastk as fk
        check()
        a = np.ones(2_000_000, np.float32)
        types = itertools.cycle(["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "uint64", "float16"])

        def work():
            while True:
                fk.div(a, a, dtype=next(types)), fk.sort(a[:999])

        def interrupt(number, frame):
            # The timer repeats, and may do so before the loop below has stopped it.
            if any(each.f_code is work.__code__ for each, _ in traceback.walk_stack(frame)):
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        for delay in range(1, 40):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay / 2000, 0.5)
                work()
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
        for _ in range(9):
            assert (fk.div(a, a, dtype=next(types)) == 1).all()
        in_child(check)
        """
    )


@needs_linux
def test_the_threads_float_mode_does_not_matter():
    script(
        """
        import ctypes, platform
        import fastk as fk
        a, b = np.float32([1, 2.5]), np.float32([3, 1])
        expected = (a / b).tobytes()
        upward = 0x800 if platform.machine() == "x86_64" else 0x400000
        libm = ctypes.CDLL("libm.so.6")
        assert libm.fesetround(upward) == 0
        assert fk.cast(a, np.int8).tolist() == [1, 2] and fk.div(a, b).tobytes() == expected
        assert libm.fegetround() == upward
        """
    )


@pytest.mark.full
@needs_linux
def test_a_million_calls_leave_memory_flat_and_compile_nothing():
    code = """
import fastk as fk
from fastk.jit.codegen.engine import compilation_count

@fk.fuse
def mix(a, b, gain):
    return fk.clamp(a * gain + b, 0, 200)

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

def calls(rng, count):
    for _ in range(count // 100):
        gain, shape = rng.uniform(0.1, 3), rng.integers(1, 60, 2)
        a, x = np.ones(shape, np.uint8), np.ones(shape, np.float32)
        q = fk.QuantizationInfo(gain, int(shape[0]))
        for _ in range(20):
            fk.mul(a, gain), fk.mul(x, x, scale=gain), mix(x, x, gain), fk.max(a), fk.quantize(x, q)

rng = np.random.default_rng(0)
calls(rng, 500_000)
memory, compilations = resident(), compilation_count()
calls(rng, 1_000_000)
assert compilation_count() == compilations
assert resident() - memory < 4 << 20, resident() - memory
"""
    script(code)


def test_a_small_stack_is_enough():
    script(
        """
        import fastk as fk
        done = []

        def work():
            x = np.ones((600, 600), np.int32)
            fk.add(x[1:], x[:-1], out=x[1:]), fk.add(x.T, x), fk.sort(x.astype(np.int16)), fk.calibrate(x, axis=1)
            check()
            done.append(x[-1, -1])

        threading.stack_size(128 << 10)
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
        assert done == [2]
        """
    )


@pytest.mark.parametrize("delay", [0.3, *[pytest.param(each, marks=pytest.mark.full) for each in (0.03, 0.7)]])
@needs_linux
def test_ctrl_c_during_the_first_call(delay):
    script(
        f"""
        import signal
        import fastk as fk
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        # Python itself drops an interrupt that lands in a finalizer, and only such a one is sent again.
        sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            signal.setitimer(signal.ITIMER_REAL, {delay})
            while True:
                check()
        except KeyboardInterrupt:
            check()
        """
    )


def test_threads_that_change_shapes_in_turn():
    script(
        """
        import fastk as fk
        from concurrent.futures import ThreadPoolExecutor

        def work(seed):
            arrays = [np.full(shape, seed, np.int16) for shape in ((3, 5), (5, 3), (40, 2))]
            for turn in range(6000):
                x = arrays[turn // 4 % 3]
                assert (fk.add(x, x[0]) == 2 * seed).all() and fk.max(fk.mul(x, turn % 50)) == seed * (turn % 50)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        """
    )


@pytest.mark.full
def test_a_module_that_compiles_while_it_is_imported(tmp_path):
    module = "import fastk as fk\nf = fk.register_format('own', 8, lambda b: float(b), lambda x: int(x))"
    (tmp_path / "own.py").write_text(module)
    script(f"sys.path.append({str(tmp_path)!r}); import own; check()")


def test_other_layouts_of_objects_are_an_error():
    code = """
        import pytest
        from fastk.jit.native import internals
        for name in "TYPE", "TUPLE_ITEMS", "FLOAT_VALUE", "DATA", "FLAGS", "CODES":
            setattr(internals, name, getattr(internals, name) - 8)
            with pytest.raises(RuntimeError, match="does not support Python"):
                internals.check_assumptions()
            setattr(internals, name, getattr(internals, name) + 8)
        """
    script(code)


@pytest.mark.full
def test_an_unresolved_symbol_is_an_error():
    code = """
        import pytest
        from fastk.jit.codegen import engine
        from fastk.jit.codegen.target import TARGET
        source = "declare i64 @absent()  define i64 @f() { %x = call i64 @absent()  ret i64 %x }"
        with pytest.raises(RuntimeError, match="symbol"):
            engine.load("absent", lambda: engine.Module("f", source, []), TARGET.machine)
        check()
        """
    script(code)


@pytest.mark.full
def test_no_roundeven_is_called_without_sse4():
    code = """
        import fastk as fk
        kernel = fk.CpuCastKernel()
        kernel.configure(fk.TensorInfo(99, "float64"), fk.TensorInfo(99, "int64"))
        assert "roundeven" not in kernel.explain().partition(".text")[2]
        """
    script(code, **({"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""} if platform.machine() == "x86_64" else {}))


def test_dropped_tensors_leave_no_memory_held():
    script(
        """
        import gc, tracemalloc
        import fastk as fk

        def requantize(rows):
            source, result = (
                fk.QuantizationInfo(np.full((rows, 11008 // size), size, np.float32), axis=1, block_size=size)
                for size in (32, 128)
            )
            assert (fk.requantize(fk.QTensor(np.full((rows, 11008), 8, np.int8), source), result).data == 2).all()

        requantize(64)
        tracemalloc.start()
        requantize(4096)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
        """
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("damage", "call", "advice"),
    [
        ("import numba.np.arrayobj as m; del m._empty_nd_impl", "fk.vectorize(lambda x: x)([1])", "numba>=0.68,<0.69"),
        ("import dask.array, dask.base as m; del m.normalize_token", "fk.abs(dask.array.ones(2))", "dask>=2024.8"),
    ],
)
def test_a_version_that_lacks_a_name_is_named(damage, call, advice):
    processes.script(
        f"""
        import pytest, fastk as fk
        {damage}
        with pytest.raises(ImportError, match="does not support.*cannot import name.*{advice}"):
            {call}
        """
    )
