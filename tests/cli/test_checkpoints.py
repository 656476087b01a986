"""What the checkpoint commands print, and that they lose nothing."""

import os
import re
import shutil
import signal
import sys

import numpy as np
import pytest
from gguf import GGUFValueType

import fastk as fk
from tests import processes
from tests.checkpoints.models import DOWN, UP, K, Q, convert, llama, real, run, save_folder, save_gguf


@pytest.fixture
def model(tmp_path, rng):
    return save_folder(tmp_path / "model", llama(rng))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def errors(capsys):
    rows = re.findall(r"^(\S+\.weight) .* (\S+)%$", capsys.readouterr().out, re.MULTILINE)
    return {name: float(percent) / 100 for name, percent in rows}


def failure(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        run(*arguments)
    assert exit.value.code == 1
    return capsys.readouterr().err


def test_convert_and_compare_list_the_errors_worst_first(model, capsys):
    out = convert(model, "int4", "--all")
    converted = errors(capsys)
    run("compare", model, out)
    compared, before, after = errors(capsys), fk.open_checkpoint(model), fk.open_checkpoint(out)
    assert len(converted) == 14 and compared.keys() == before.keys()
    for listed in converted, compared:
        assert list(listed.values()) == sorted(listed.values(), reverse=True)
        for name, error in listed.items():
            x, y = real(before[name]), real(after[name])
            assert error == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(x), rel=0.006)


def test_compare_knows_ggufs_names_and_order_of_rows(model, tmp_path, capsys):
    x = {name: real(tensor) for name, tensor in fk.open_checkpoint(model).items()}
    tensors = {
        "blk.0.attn_q.weight": x[Q].reshape(4, 2, 16, 128).swapaxes(1, 2).reshape(128, 128),
        "blk.0.attn_k.weight": x[K],
        "blk.0.ffn_up.weight": x[UP] * 1.5,
        "blk.0.ffn_down.weight": x[DOWN][1:],
        "rope_freqs.weight": x[K][0],
    }
    other = save_gguf(tmp_path / "x.gguf", tensors, [("llama.attention.head_count", 4, GGUFValueType.UINT32)])
    run("compare", model, other)
    assert errors(capsys) == {UP: 0.5, Q: 0, K: 0}
    run("compare", other, model)
    assert re.search(r"ffn_up.* 33.3%.*1 only in .*rope_freqs.*1 differ in shape", capsys.readouterr().out, re.DOTALL)


def test_compare_of_values_that_are_not_finite_or_not_float(tmp_path, capsys):
    def save(name, *values):
        fk.save(tmp_path / name, {f"{n}.weight": np.array(x) for n, x in enumerate(values)})
        return tmp_path / name

    f32 = np.float32
    first = save("a", f32([-np.inf, np.nan, 2]), f32([1, 2]), [2**40], f32([3e38]), f32([0]), [True], [1j], f32([]))
    second = save(
        "b", f32([-np.inf, np.nan, 1]), f32([1, np.nan]), [2**39], f32([-3e38]), f32([0]), [True], [2j], f32([])
    )
    run("compare", first, second)
    assert errors(capsys) == {f"{n}.weight": x for n, x in enumerate([0.5, np.inf, 0.5, 2, 0, 0, 1, 0])}


def test_compare_draws(model, tmp_path):
    pytest.importorskip("matplotlib")
    run("compare", model, convert(model, "int8"), "--plot", tmp_path / "errors.png")
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_inspect(model, capsys):
    out = convert(model, "mxfp4")
    capsys.readouterr()
    run("inspect", out)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [UP, "mxfp4", "384", "x", "128", "26.1", "kB", "4.25"] in rows
    assert ["bfloat16", "3", "12,928", "25.9", "kB", "16.00"] in rows


@pytest.mark.skipif(sys.platform == "win32", reason="makes symbolic links")
def test_nothing_is_replaced_unasked_and_the_source_never(model, tmp_path, capsys):
    out, notes, links = convert(model, "int8"), tmp_path / "notes", tmp_path / "links"
    notes.mkdir(), (notes / "thesis.txt").write_text("mine"), (tmp_path / "alias").symlink_to(model), links.mkdir()
    for file in model.iterdir():
        (links / file.name).symlink_to(file)
    before = contents(tmp_path)
    assert "--force" in failure(capsys, "convert", model, out, "--to", "int4")
    for source, destination, said in [
        (model, model, "is the source"),
        (model, tmp_path / "alias", "is the source"),
        (model, tmp_path, "is the source"),
        (links, model, "is the source"),
        (model / "model.safetensors", model / "model.safetensors", "is the source"),
        (model, model / "new" / "int4", "inside the source"),
        (model, notes, "holds no model"),
        (model, tmp_path / "new.gguf", "the result is a folder"),
        (model, notes / "thesis.txt", "is a file"),
        (tmp_path / "missing", out, "No such file"),
    ]:
        assert said in failure(capsys, "convert", source, destination, "--to", "int4", "--force")
    assert contents(tmp_path) == before
    run("convert", model, out, "--to", "int4", "--force")
    assert fk.open_checkpoint(out)[UP].scheme.name == "int4"


def test_the_free_space_is_checked_first(model, tmp_path, capsys, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "1,000 are free" in failure(capsys, "convert", model, tmp_path / "out", "--to", "int8")
    assert os.listdir(tmp_path) == ["model"]


def test_a_write_that_fails_keeps_the_old_model(model, tmp_path, capsys):
    resource = pytest.importorskip("resource")
    out = convert(model, "int8")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        said = failure(capsys, "convert", model, out, "--to", "float32", "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "too large" in said and contents(tmp_path) == before


#: The signal comes when the fifth slab has been written, at a fixed point of the main thread.
SIGNALLED = """
import itertools, os, signal, sys
from rich.progress import Progress
from fastk.cli.commands import main
slabs = itertools.count(1)
def signalling(*_):
    if next(slabs) == 5:
        os.kill(os.getpid(), int(sys.argv[1]))
Progress.advance = signalling
signal.signal(signal.SIGINT, signal.default_int_handler)
main(sys.argv[2:])
assert not {"torch", "transformers"} & sys.modules.keys()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", *[pytest.param(n, marks=pytest.mark.full) for n in ("SIGTERM", "SIGKILL")]])
def test_an_ended_conversion_leaves_no_model_and_the_next_clears_up(name, model, tmp_path):
    number = getattr(signal, name)
    arguments = "convert", model, tmp_path / "out", "--to", "bfloat16"
    process = processes.start("-c", SIGNALLED, int(number), *arguments)
    assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode in (128 + number, -number)
    left = [path for path in tmp_path.rglob("*") if model not in (path, *path.parents)]
    assert bool(left) == (number == signal.SIGKILL) and not (tmp_path / "out").exists()
    for path in (path for path in left if path.suffix in (".safetensors", ".json")):
        with pytest.raises(fk.ValidationError):
            fk.open_checkpoint(path)
    processes.python("-c", SIGNALLED, 0, *arguments)
    assert sorted(os.listdir(tmp_path)) == ["model", "out"]


@pytest.mark.full
def test_gguf_does_not_wait_for_the_import_of_ml_dtypes(tmp_path):
    source = save_gguf(tmp_path / "x.gguf", {"blk.0.ffn_up.weight": np.ones((2, 32), np.float16)})
    code = "import sys, fastk.cli.commands as c; c.main(sys.argv[1:]); assert 'ml_dtypes' not in sys.modules"
    processes.python("-c", code, "convert", source, tmp_path / "y.gguf", "--to", "q4_0")


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_gigabytes_convert_within_512_mib(tmp_path, rng):
    peak = "import sys, fastk.cli.commands as c; c.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    rows = np.tile(rng.normal(0, 0.05, (64, 8192)).astype(np.float16), (1024, 1))  # 1 GiB.
    source = save_folder(tmp_path / "model", {UP: rows, DOWN: rows}, dtype="float16")
    for to in "nvfp4", "bfloat16":
        status = processes.python("-c", peak, "convert", source, tmp_path / to, "--to", to)
        assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 512 << 10
        shutil.rmtree(source)
        source = tmp_path / to
    shutil.rmtree(source)
