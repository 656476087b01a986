"""A replacement is whole or absent, and what a killed writer left does not stay."""

import os
from pathlib import Path

import pytest

from fastk.system.atomic import replacing, replacing_folder
from tests import processes

WRITER = """
import sys, time
from fastk.system.atomic import replacing
with replacing(sys.argv[1]) as temporary:
    for name in temporary, temporary + ".of-a-library":
        open(name, "w").write("half")
    print(flush=True)
    time.sleep(60)
"""


def write(path, text):
    with replacing(path) as temporary:
        Path(temporary).write_text(text)


def test_the_next_writer_clears_what_a_killed_one_left_but_spares_a_living_one(tmp_path):
    write(tmp_path / "a", "old")
    with processes.start("-c", WRITER, tmp_path / "a") as writer:
        try:
            writer.stdout.readline()
            during = set(os.listdir(tmp_path))
            write(tmp_path / "b", "other")
            assert set(os.listdir(tmp_path)) == during | {"b"} and len(during) > 1
        finally:
            writer.kill()
    (tmp_path / ".fastk-0123456789abcdef.tmp").write_text("a bare temporary file")
    (tmp_path / ".fastk-notes.tmp").write_text("the user's")
    write(tmp_path / "c", "next")
    assert sorted(os.listdir(tmp_path)) == [".fastk-notes.tmp", "a", "b", "c"]
    assert (tmp_path / "a").read_text() == "old"


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    with replacing_folder(tmp_path / "model") as folder:
        (folder / "first").touch()
    with pytest.raises(KeyboardInterrupt), replacing_folder(tmp_path / "model") as folder:
        (folder / "second").touch()
        raise KeyboardInterrupt
    assert os.listdir(tmp_path / "model") == ["first"]
    with replacing_folder(tmp_path / "model") as folder:
        (folder / "third").touch()
    assert os.listdir(tmp_path / "model") == ["third"] and os.listdir(tmp_path) == ["model"]


#: It dies just before the new folder would get its name.
KILLED = """
import os, sys
from fastk.system.atomic import replacing_folder
rename = os.rename
os.rename = lambda old, new: os._exit(0) if os.fspath(new) == sys.argv[1] else rename(old, new)
with replacing_folder(sys.argv[1]) as folder:
    (folder / "second").touch()
"""


def test_a_folder_that_a_killed_writer_moved_aside_comes_back(tmp_path):
    model = tmp_path.resolve() / "model"
    model.mkdir(), (model / "first").touch()
    processes.python("-c", KILLED, model)
    model.touch(exist_ok=False)
    write(tmp_path / "a", "text")  # While its name is taken, the old folder is kept.
    model.unlink()
    write(tmp_path / "a", "text")
    assert sorted(os.listdir(tmp_path)) == ["a", "model"] and os.listdir(model) == ["first"]


def test_a_missing_folder_is_not_made(tmp_path):
    with pytest.raises(FileNotFoundError):
        write(tmp_path / "missing" / "a", "text")
    assert not os.listdir(tmp_path)
