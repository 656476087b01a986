"""Converting a model with the command, beside the peers' whole runs and a plain copy of the larger side.

Each is a process of its own, with files in the page cache. Start-up is the command's time on a tiny model. Either of a
case's two targets suffices.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import gguf
import numpy as np
import pytest

import fastk as fk
from tests.checkpoints.models import BF16, save_folder, save_gguf, save_imatrix

LAYERS, WIDTH = 8, 2048
PRESETS = {"nvfp4": "NVFP4A16"}
COMPRESS = """
import sys
from examples.model_quality import save_compressed
from tests.checkpoints import peers
save_compressed(peers.loaded(sys.argv[1]), sys.argv[2], sys.argv[3])
"""
DECOMPRESS = """
import sys
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, convert_checkpoint
convert_checkpoint(sys.argv[1], sys.argv[2], converter=CompressedTensorsDequantizer(sys.argv[1]))
"""


def save_model(place, container, width, layers):
    values = np.random.default_rng(0).standard_normal(4 * width * width, np.float32) * np.float32(0.02)
    values = values.astype(BF16 if container == "folder" else np.float16)
    shapes = {"model.embed_tokens": (256, width), "model.norm": (width,)}
    for layer in (f"model.layers.{n}" for n in range(layers)):
        shapes |= {f"{layer}.self_attn.{x}_proj": (width, width) for x in "qkvo"}
        shapes |= {f"{layer}.mlp.{x}_proj": (4 * width, width) for x in ("gate", "up")}
        shapes |= {f"{layer}.mlp.down_proj": (width, 4 * width)}
        shapes |= {f"{layer}.{x}_layernorm": (width,) for x in ("input", "post_attention")}
    tensors = {f"{name}.weight": values[: np.prod(shape)].reshape(shape) for name, shape in shapes.items()}
    if container == "folder":
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers, "vocab_size": 256}
        return save_folder(place, tensors, num_attention_heads=8, tie_word_embeddings=True, **sizes)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    sizes = {"embedding_length": width, "feed_forward_length": 4 * width, "block_count": layers, "context_length": 64}
    header = [
        (f"llama.{key}", n, gguf.GGUFValueType.UINT32) for key, n in (sizes | {"attention.head_count": 8}).items()
    ]
    header.append(("llama.attention.layer_norm_rms_epsilon", 1e-5, gguf.GGUFValueType.FLOAT32))
    return save_gguf(place, {names.get_name(name, [".weight"]): x for name, x in tensors.items()}, header)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def timed(command, out):
    """The seconds of a run that writes `out` afresh."""
    remove(out)
    os.sync()
    start, quiet = time.perf_counter(), subprocess.DEVNULL
    process = subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet, cwd=Path(__file__).parent.parent)
    assert process.wait() == 0, command
    return time.perf_counter() - start


def fastk(source, out, to, *options):
    return sys.executable, "-m", "fastk", "convert", source, out, "--to", to, *options


def record(results, work, name, target, theirs, ours):
    row = results["tables"].setdefault("checkpoints", {}).setdefault(work, {"target": target, "cells": {}})
    row["cells"]["All threads"] = {"peer": name, "ratio": theirs / ours, "seconds": ours}


def peer(source, out, to):
    if source.is_file():
        kind = {"float16": "f16"}.get(to, to)
        return "llama-quantize", "--allow-requantize", source, out, kind
    return sys.executable, "-c", *((COMPRESS, source, out, PRESETS[to]) if to in PRESETS else (DECOMPRESS, source, out))


@pytest.mark.parametrize("scheme", ["nvfp4", "q4_0"])
def test_there_and_back(scheme, tmp_path, results, pytestconfig):
    container, floats = ("folder", "bfloat16") if scheme in PRESETS else ("gguf", "float16")
    rival = "compressed-tensors" if container == "folder" else "llama-quantize"
    if container == "gguf" and not shutil.which(rival):
        pytest.skip("needs llama.cpp on PATH")
    large = source = save_model(tmp_path / "large", container, WIDTH, LAYERS)
    tiny, out = save_model(tmp_path / "tiny", container, 256, 1), tmp_path / "out"
    timed(("cp", "-r", large, out), out)  # A virtual machine is slow to back memory that it has not used yet.
    for before, to in (floats, scheme), (scheme, floats):
        outs = {"copy": out, "start-up": tmp_path / f"tiny-{to}", "fastk": tmp_path / to}
        commands = {
            "copy": ("cp", "-r", large, out),
            "start-up": fastk(tiny, outs["start-up"], to),
            "fastk": fastk(source, outs["fastk"], to),
        }
        rounds = [[timed(commands[name], outs[name]) for name in outs] for _ in range(pytestconfig.option.rounds or 1)]
        copy, start_up, ours = map(statistics.median, zip(*rounds, strict=True))
        theirs = timed(peer(source, out, to), out)
        print(f"\n{before} to {to}: {ours=:.2f} s, {start_up=:.2f} s, {copy=:.2f} s, {theirs=:.2f} s")
        for name, seconds, target in (rival, theirs, 10), ("1.5 copies and start-up", 1.5 * copy + start_up, 1):
            record(results, f"1 GB, {before} to {to}, beside {name}", name, target, seconds, ours)
        source, tiny = outs["fastk"], outs["start-up"]
    shutil.rmtree(tmp_path)


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp on PATH")
@pytest.mark.parametrize("has_imatrix", [False, True], ids=["plain", "imatrix"])
@pytest.mark.parametrize("size", ["270 MB", "1 GB"])
def test_q4_k_m(size, has_imatrix, tmp_path, results, pytestconfig):
    """The smaller model is SmolLM2-135M. Most of its matrices fall back to `q5_0`."""
    source, out, options = tmp_path / "f16.gguf", tmp_path / "out.gguf", ()
    if size == "1 GB":
        save_model(source, "gguf", WIDTH, LAYERS)
    else:
        from tests.checkpoints import peers

        peers.save_gguf(peers.hub("HuggingFaceTB/SmolLM2-135M-Instruct"), source)
    if has_imatrix:
        rng, weights = np.random.default_rng(0), fk.open_checkpoint(source)
        widths = {name.removesuffix(".weight"): x.shape[1] for name, x in weights.items() if x.ndim == 2}
        entries = {name: (rng.lognormal(size=(1, width)), [1]) for name, width in widths.items() if "blk" in name}
        options = "--imatrix", save_imatrix(tmp_path / "imatrix.gguf", entries)
    command = fastk(source, out, "q4_k_m", *options)
    timed(command, out)  # This fills the code cache.
    ours = statistics.median(timed(command, out) for _ in range(pytestconfig.option.rounds or 3))
    theirs = timed(("llama-quantize", *options, source, out, "q4_k_m"), out)
    print(f"\n{size} to q4_k_m, {has_imatrix=}: {ours=:.2f} s, {theirs=:.2f} s")
    work, target = (
        f"{size}, float16 to q4_k_m" + " with importance" * has_imatrix,
        5 if size == "1 GB" else 2 + has_imatrix,
    )
    record(results, work, "llama-quantize", target, theirs, ours)
    shutil.rmtree(tmp_path)
