"""Converting a model of 1 GB with the command, beside the peers' whole runs and a plain copy of the larger side.

`pytest -s bench/test_checkpoints.py` prints a row for each case. Start-up is the command's time on a tiny model.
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

from tests.checkpoints.models import BF16, save_folder, save_gguf

ROUNDS, LAYERS, WIDTH = 3, 8, 2048
PRESETS = {"nvfp4": "NVFP4A16", "int4": "W4A16", "fp8_block": "FP8_BLOCK"}
COMPRESS = """
import sys
from tests.checkpoints import peers
peers.save_compressed(peers.loaded(sys.argv[1]), sys.argv[2], sys.argv[3])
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


def fastk(source, out, to):
    return sys.executable, "-m", "fastk", "convert", source, out, "--to", to


def peer(source, out, to):
    if source.is_file():
        kind = {"float16": "f16", "q4_k": "q4_k_s"}.get(to, to)
        return "llama-quantize", "--pure", "--allow-requantize", source, out, kind
    return sys.executable, "-c", *((COMPRESS, source, out, PRESETS[to]) if to in PRESETS else (DECOMPRESS, source, out))


@pytest.mark.parametrize("scheme", [*PRESETS, "q8_0", "q4_0", "q4_k"])
def test_there_and_back(scheme, tmp_path):
    container, floats = ("folder", "bfloat16") if scheme in PRESETS else ("gguf", "float16")
    if container == "gguf" and not shutil.which("llama-quantize"):
        pytest.skip("needs llama.cpp on PATH")
    large, tiny = (
        save_model(tmp_path / "large", container, WIDTH, LAYERS),
        save_model(tmp_path / "tiny", container, 256, 1),
    )
    out, source, small = tmp_path / "out", large, tiny
    for to in scheme, floats:
        commands = {
            "copy": ("cp", "-r", large, out),
            "copy and sync": ("sh", "-c", 'cp -r "$0" "$1" && sync', large, out),
            "start-up": fastk(small, out, to),
            "fastk": fastk(source, out, to),
        }
        rounds = [{name: timed(command, out) for name, command in commands.items()} for _ in range(ROUNDS)]
        seconds = {name: statistics.median(each[name] for each in rounds) for name in commands}
        result = out.rename(tmp_path / to)
        seconds["peer"] = timed(peer(source, out, to), out)
        print(f"\n{scheme}, to {to}:", ", ".join(f"{name} {value:.2f} s" for name, value in seconds.items()))
        timed(fastk(small, tmp_path / f"tiny-{to}", to), out)
        source, small = result, tmp_path / f"tiny-{to}"
    shutil.rmtree(tmp_path)
