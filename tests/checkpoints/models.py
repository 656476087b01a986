"""Small checkpoints, written by the containers' own libraries."""

import json
import re

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import fastk as fk
from fastk.cli.commands import main

BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
UP, DOWN, Q, K, V = (
    f"model.layers.0.{layer}_proj.weight"
    for layer in ("mlp.up", "mlp.down", "self_attn.q", "self_attn.k", "self_attn.v")
)


def llama(rng, width=128, inner=384, dtype=BF16, shared=128):
    shapes = {"model.embed_tokens": (50, width), "lm_head": (50, width), "model.norm": (width,)}
    for layer in "model.layers.0.", "model.layers.1.":
        shapes |= {f"{layer}self_attn.{x}_proj": ({"k": shared, "v": 40}.get(x, width), width) for x in "qkvo"}
        shapes |= {
            f"{layer}mlp.{x}_proj": (width, inner) if x == "down" else (inner, width) for x in ("gate", "up", "down")
        }
    return {f"{name}.weight": rng.normal(0, 0.05, shape).astype(dtype) for name, shape in shapes.items()}


def save_folder(folder, tensors, shards=1, **config):
    folder.mkdir(exist_ok=True)
    names = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    weight_map = {key: names[at % shards] for at, key in enumerate(tensors)}
    for name in names:
        save_file({key: x for key, x in tensors.items() if weight_map[key] == name}, folder / name, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"} | config))
    return folder


def save_gguf(path, tensors, values=(), architecture="llama", **options):
    """A tensor is an array, or a pair of blocks and their type. A value is the arguments of `add_key_value`."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, *value in values:
        writer.add_custom_alignment(value[0]) if key == "general.alignment" else writer.add_key_value(key, *value)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_imatrix(path, entries):
    """An entry has the sums of the squares of a matrix's inputs, and their number, for each expert."""
    tensors = {}
    for name, (sums, counts) in entries.items():
        tensors |= {f"{name}.weight.in_sum2": np.float32(sums), f"{name}.weight.counts": np.float32(counts)[:, None]}
    values = [(f"imatrix.chunk_{key}", 4, gguf.GGUFValueType.UINT32) for key in ("count", "size")]
    return save_gguf(path, tensors, [*values, ("imatrix.datasets", ["text"], gguf.GGUFValueType.ARRAY)])


def run(*arguments):
    main(list(map(str, arguments)))


def convert(source, to, *options):
    out = source.with_name(f"{to}-{source.name}")
    run("convert", source, out, "--to", to, *options)
    return out


def real(tensor):
    return fk.dequantize(tensor) if isinstance(tensor, fk.QTensor) else tensor.astype(np.float32)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def quantized(path):
    return {name for name, tensor in fk.open_checkpoint(path).items() if isinstance(tensor, fk.QTensor)}


def matches(patterns, layer):
    """As transformers and vLLM read the targets and the `ignore` of compressed-tensors."""
    return any(re.match(each[3:], layer) if each.startswith("re:") else each == layer for each in patterns)


def is_ignored(folder, layer):
    return matches(config_of(folder)["quantization_config"]["ignore"], layer)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def failure(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        run(*arguments)
    assert exit.value.code == 1
    return capsys.readouterr().err


def refusal(capsys, source, to, *options):
    """What a conversion says that writes nothing."""
    before = set(source.parent.iterdir())
    said = failure(capsys, "convert", source, source.with_name(f"refused-{source.name}"), "--to", to, *options)
    assert set(source.parent.iterdir()) == before
    return said
