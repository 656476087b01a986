"""The code cache: what a second process finds in it, and all that may be wrong with it."""

import errno
import os
import platform
import re
import shutil
from pathlib import Path

import pytest

import fastk as fk
from fastk.cli.commands import main
from fastk.jit.codegen import cache
from fastk.jit.codegen.code import Code
from tests import processes

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")
KEY = cache.key_of("an entry")

#: Prints how many functions it had to write. Its calls reach most of the native routines and kinds of loop.
WORK = """
import sys
import numpy as np
import fastk as fk
from fastk.jit.codegen import code, engine

written, module = [], code.Code.finished
code.Code.finished = lambda self: written.append(self) or module(self)
x = np.arange(6000, dtype=np.float32).reshape(2, -1)
assert (fk.fuse(lambda a: a * 2 + 1)(x) == x * 2 + 1).all() and fk.sum(x) == 5999 * 3000
assert fk.topk(x[0], 40)[0].tolist() == list(range(2999, 2959, -1)) and (fk.add(x.T, 1) == x.T + 1).all()
assert not {"numba", "loky"} & set(sys.modules)
print(len(written))
"""


def functions_written(folder, prelude="", **environment):
    return int(processes.python("-c", prelude + WORK, FASTK_CACHE_DIR=str(folder), **environment))


def entries(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.code")}


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    assert functions_written(folder) > 5
    return folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def test_a_second_process_writes_no_code(filled):
    assert functions_written(filled) == 0


@pytest.mark.full
def test_entries_hold_nothing_of_the_process_that_wrote_them(filled, tmp_path):
    functions_written(tmp_path)
    assert entries(tmp_path) == entries(filled)


@pytest.mark.full
def test_racing_processes_and_damaged_entries(filled, tmp_path):
    for _ in range(2):
        racing = [processes.start("-c", WORK, FASTK_CACHE_DIR=str(tmp_path)) for _ in range(8)]
        assert sum(int(processes.finish(each, 300)) for each in racing) > 5
        assert entries(tmp_path) == entries(filled) and not list(tmp_path.rglob("*.code.*"))
        for at, path in enumerate(tmp_path.rglob("*.code")):
            content = path.read_bytes()
            path.write_bytes([content[:-9], b"", content[:-1] + b"?", content][at % 4])


@pytest.mark.full
@pytest.mark.parametrize(
    "change",
    [
        "import os; os.environ |= {'NUMBA_CPU_NAME': 'generic'}",
        "from fastk.system import cpu_info; cpu_info._on_linux = lambda: ('', {1: 1 << 14, 2: 1 << 17})",
        "from fastk.core import thresholds as t; t.FITTED = t.FITTED._replace(row_granule=32)",
    ],
)
@pytest.mark.skipif(platform.system() != "Linux", reason="describes another CPU as Linux would")
def test_another_machine_shares_the_folder_but_not_the_code(filled, tmp_path, change):
    shared = shutil.copytree(filled, tmp_path / "cache")
    assert functions_written(shared, change) > 5
    assert functions_written(shared, change) == functions_written(shared) == 0


@pytest.mark.full
def test_changed_source_never_meets_old_code(filled, tmp_path):
    shared = shutil.copytree(filled, tmp_path / "cache")
    package = shutil.copytree(Path(fk.__file__).parent, tmp_path / "fastk")
    assert functions_written(shared, PYTHONPATH=str(tmp_path)) == 0
    upgrade = f"import fastk, time; time.sleep(0.1); open({str(package / 'ir/vec.py')!r}, 'a').write('#')"
    assert functions_written(shared, upgrade, PYTHONPATH=str(tmp_path)) > 5
    # That process ran the old source, so it must have left nothing for the new one.
    assert functions_written(shared, PYTHONPATH=str(tmp_path)) > 5


@pytest.mark.full
def test_a_changed_function_of_a_user_gives_its_own_results(tmp_path):
    code = """
        import fastk as fk
        own = fk.register_format("own", 8, lambda bits: bits / {0}, lambda x: int({0} * x))
        assert fk.cast([1.5], own).data == 1.5 * {0} and fk.fuse(lambda x: x * {0})(np.uint8([3])) == 3 * {0}
        assert fk.vectorize(lambda x: x + {0})(np.float32([1])) == 1 + {0}
    """
    for factor in 2, 4:
        processes.script(code.format(factor), FASTK_CACHE_DIR=str(tmp_path))


@pytest.mark.full
def test_an_empty_name_turns_it_off(tmp_path):
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path))
    assert functions_written("", **homes) > 5 and not list(tmp_path.iterdir())


def test_a_damaged_or_renamed_entry_is_missing(folder):
    cache.write(KEY, b"code")
    (path,) = folder.rglob("*.code")
    whole, other = path.read_bytes(), KEY[:-8] + 8 * "0"
    path.with_stem(other).write_bytes(whole)
    assert cache.read(KEY) == b"code" and cache.read(other) is None
    for damaged in b"", whole[:-1], whole[:-1] + b"?", whole + b"\0":
        path.write_bytes(damaged)
        assert cache.read(KEY) is None


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_disk_that_takes_nothing_still_gives_its_entries(folder, monkeypatch, number):
    def refuse(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    cache.write(KEY, b"old")
    for name in ("replace", "utime", "mkdir", "unlink")[: 4 if number == errno.EROFS else 1]:
        monkeypatch.setattr(os, name, refuse)
    cache.write(KEY, b"new")
    assert cache.read(KEY) == b"old" and (number == errno.EROFS or not list(folder.rglob("*.code.*")))


def test_a_file_in_the_folders_place(folder):
    folder.touch()
    cache.write(KEY, b"code")
    assert cache.read(KEY) is None


@needs_posix
@pytest.mark.parametrize("depth", range(3))
@pytest.mark.parametrize("permission", [0o020, 0o002])
def test_nothing_is_loaded_that_others_may_write(folder, depth, permission):
    cache.write(KEY, b"code")
    (path,) = folder.rglob("*.code")
    shared = [path, *path.parents][depth]
    shared.chmod(shared.stat().st_mode | permission)
    assert cache.read(KEY) is None


def test_the_size_limit_drops_the_least_used_and_only_entries(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 1 << 20)
    cache.write(KEY, b"in use")
    os.utime(next(folder.rglob("*.code")), (4e9, 4e9))
    (notes := next(folder.iterdir()) / "notes.txt").write_bytes(bytes(1 << 20))
    for number in range(600):
        cache.write(cache.key_of(number), bytes(4000))
    assert 1 << 19 < cache.size(folder) <= 1 << 20 and cache.read(KEY) and notes.exists()


@needs_posix
def test_info_shows_the_folder_its_size_and_its_limit(folder, capsys):
    cache.write(KEY, bytes(3 << 19))
    main(["info"])
    assert re.search(rf"code cache: +{folder}, 1\.\d MiB of at most 128 MiB", capsys.readouterr().out)
    folder.chmod(0o777)
    main(["info"])
    assert "off, since other users may write" in capsys.readouterr().out


@pytest.mark.parametrize("value", [object(), {1}, print])
def test_what_another_process_could_not_recognize_is_no_key(value):
    with pytest.raises(TypeError, match="cannot select code"):
        cache.key_of((1, value))


def test_values_that_only_look_alike_have_other_keys():
    values = [1, 1.0, True, "1", b"1", (1,), [1], 0.0, -0.0, ("a,b",), ("a", "b")]
    values += [entries] * 2  # A function from outside fastk may have changed.
    assert len(set(map(cache.key_of, values))) == len(values)


def test_no_bare_address_gets_into_code():
    with pytest.raises(AssertionError, match="would be cached"):
        Code("leak", 0).variable(0x7F6C1C9DA460)
    with pytest.raises(AssertionError, match="would be cached"):
        Code("leak", 0).call(0x400000)
    writers = [path for path in Path(fk.__file__).with_name("jit").rglob("*.py") if "code: Code" in path.read_text()]
    assert writers and not [path.name for path in writers if re.search(r"\bid\(", path.read_text())]
