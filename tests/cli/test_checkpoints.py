"""What the checkpoint commands print, and that they lose nothing."""

import io
import os
import re
import shutil
import signal
import struct
import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFValueType

import fastk as fk
from tests import processes
from tests.checkpoints.models import (
    DOWN,
    UP,
    K,
    Q,
    contents,
    convert,
    failure,
    llama,
    real,
    run,
    save_folder,
    save_gguf,
)

SOME = struct.pack("<Q", 2) + b"{}"  # A safetensors file.


@pytest.fixture
def model(tmp_path, rng):
    return save_folder(tmp_path / "model", llama(rng))


def errors(capsys):
    rows = re.findall(r"^(\S+\.weight) .* (\S+)%$", capsys.readouterr().out, re.MULTILINE)
    return {name: float(percent) / 100 for name, percent in rows}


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
        "output_norm.weight": x["model.norm.weight"] + 1,  # As in Gemma.
        "blk.0.ffn_up.weight": x[UP] * 1.5,
        "blk.0.ffn_down.weight": x[DOWN][1:],
        "rope_freqs.weight": x[K][0],
    }
    other = save_gguf(tmp_path / "x.gguf", tensors, [("llama.attention.head_count", 4, GGUFValueType.UINT32)])
    run("compare", model, other)
    assert errors(capsys) == pytest.approx({UP: 0.5, Q: 0, K: 0, "model.norm.weight": 0}, abs=1e-5)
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


def test_the_text_of_each_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.tile(np.float32([127, 0.5]), (100, 32))  # int8 loses each 0.5.
    save_folder(tmp_path / "model", {UP: x, "model.norm.weight": x[0]}, dtype="float32")
    for command in "convert model out --to int8", "inspect out", "compare model out":
        run(*command.split())
    assert re.sub(r"in \S+ s:", "in 0.1 s:", capsys.readouterr().out) == TEXT


TEXT = """\
Left, and why               Tensors       Size  Names
norm, bias or other vector        1  256 bytes  model.norm.weight

Tensor                             From     To     Before   After  Relative RMS error
model.layers.0.mlp.up_proj.weight  float32  int8  25.6 kB  6.8 kB              0.394%
1 in all                                          25.6 kB  6.8 kB              0.394%

Wrote out in 0.1 s: 26.1 kB became 8.1 kB, 8.75 bits for each weight.
Tensor                             Type        Shape       Size   Bits
model.layers.0.mlp.up_proj.weight  int8     100 x 64     6.8 kB   8.52
model.norm.weight                  float32        64  256 bytes  32.00

Type     Tensors  Weights       Size   Bits
int8           1    6,400     6.8 kB   8.52
float32        1       64  256 bytes  32.00
all            2    6,464     7.1 kB   8.75

Tensor                             From     To          Before      After  Relative RMS error
model.layers.0.mlp.up_proj.weight  float32  int8       25.6 kB     6.8 kB              0.394%
model.norm.weight                  float32  float32  256 bytes  256 bytes                  0%
2 in all                                               25.9 kB     7.1 kB              0.392%

"""


def test_inspect_lists_types_that_cannot_be_read(tmp_path, capsys):
    blocks = np.zeros((2, 74), np.uint8), GGMLQuantizationType.IQ2_XS
    path = save_gguf(tmp_path / "x.gguf", {"known": blocks, "future": blocks, "norm": np.ones(8, np.float32)})
    record = b"future" + struct.pack("<IQQ", 2, 256, 2)
    path.write_bytes(path.read_bytes().replace(record + b"\x11", record + b"\xc8"))
    run("inspect", path)
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:4]] == [
        "known iq2_xs 2 x 256 148 bytes 2.31".split(),  # noqa: SIM905
        "future number 200 2 x 256 160 bytes 2.50".split(),  # noqa: SIM905
        "norm float32 8 32 bytes 32.00".split(),  # noqa: SIM905
    ]
    assert "IQ2_XS" in failure(capsys, "convert", path, tmp_path / "y.gguf", "--to", "f16")


def test_a_name_that_the_terminal_cannot_show_is_escaped(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    run("convert", model, tmp_path / "模型", "--to", "int8")
    assert rb"\u6a21\u578b in" in sys.stdout.buffer.getvalue() and (tmp_path / "模型" / "config.json").exists()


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


@pytest.mark.parametrize(
    ("is_model", "files", "named"),
    [
        (False, {"config.json": b'{"port": 8080}', ".git/HEAD": b"", "src/main.py": b""}, ".git"),
        (False, {"a.safetensors": SOME, "b.safetensors": SOME}, "a.safetensors"),
        (False, {"a.safetensors": SOME, "other/model.safetensors": SOME}, "other/model.safetensors"),
        (False, {"model.safetensors": b"notes"}, "model.safetensors"),
        (True, {"config.json": b'{"port": 8080}'}, "config.json"),
        (True, {".git/HEAD": b""}, ".git"),
        (True, {"lora.safetensors": SOME}, "lora.safetensors"),
        (True, {"train.py": b"edited"}, "train.py"),
    ],
)
def test_force_replaces_only_a_folder_that_is_one_model(is_model, files, named, model, tmp_path, capsys):
    (model / "train.py").write_text("original"), (model / "tokenizer.json").write_text("{}")
    out = convert(model, "bf16") if is_model else tmp_path / "bf16-model"
    if is_model:
        convert(model, "bf16", "--force")
    for name, data in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True), (out / name).write_bytes(data)
    before = contents(tmp_path)
    assert f" {named}," in failure(capsys, "convert", model, out, "--to", "bf16", "--force")
    assert contents(tmp_path) == before


def test_force_replaces_only_a_file_that_is_one_model(tmp_path, rng, capsys):
    model = save_folder(tmp_path / "model", llama(rng), shards=2)
    first, second = sorted(model.glob("*.safetensors"))
    whole = save_folder(tmp_path / "whole", llama(rng)) / "model.safetensors"
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for out in tmp_path / "notes.txt", model / "config.json", second, whole:
        assert "even --force" in failure(capsys, "convert", first, out, "--to", "f16", "--force")
    assert contents(tmp_path) == before
    for to in "float16", "float32":
        run("convert", first, tmp_path / "x.safetensors", "--to", to, "--force")
        assert {x.dtype.name for x in fk.load(tmp_path / "x.safetensors").values()} == {to}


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
Progress.advance, sys.stderr.isatty = signalling, lambda: True
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
main(sys.argv[2:])
assert not {"torch", "transformers"} & sys.modules.keys()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(
    "name", ["SIGINT", *[pytest.param(n, marks=pytest.mark.full) for n in ("SIGTERM", "SIGHUP", "SIGKILL")]]
)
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
