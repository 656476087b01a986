"""What a conversion writes and leaves."""

import json
import re
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType
from numpy.testing import assert_allclose, assert_array_equal

import fastk as fk
from fastk.quantization.schemes.named import SCHEMES
from tests.checkpoints.models import (
    BF16,
    DOWN,
    UP,
    K,
    Q,
    V,
    config_of,
    convert,
    is_ignored,
    llama,
    matches,
    quantized,
    real,
    refusal,
    save_folder,
    save_gguf,
)
from tests.checkpoints.test_reading import LAYOUTS, VALUES

TARGETS = "int8", "int4", "fp8", "fp8_block", "mxfp4", "mxfp8", "nvfp4"
ODD = "model.layers.1.mlp.down_proj.weight"
pytestmark = pytest.mark.usefixtures("small_slabs")


@pytest.mark.parametrize("to", TARGETS)
def test_a_folder_has_the_values_of_quantize(to, tmp_path, rng):
    tensors = llama(rng)
    out = convert(save_folder(tmp_path / "model", tensors, shards=2), to)
    with fk.open_checkpoint(out) as checkpoint:
        assert checkpoint.keys() == tensors.keys() and checkpoint[DOWN].scheme.name == to
        for name, x in tensors.items():
            assert is_ignored(out, name.removesuffix(".weight")) == ("_proj" not in name)
            if "_proj" not in name:
                assert_array_equal(checkpoint[name], x, strict=True)
            elif to != "nvfp4" or "down" in name:
                # The file has the reciprocal of nvfp4's tensor scale.
                expected = fk.quantize(x, to, method="mse" if to.startswith(("mx", "nv")) else "minmax")
                assert_allclose(real(checkpoint[name]), real(expected), rtol=3e-7 * (to == "nvfp4"))
        for name, again in fk.open_checkpoint(convert(out, to)).items():
            assert_array_equal(real(again), real(checkpoint[name]))
    index = json.loads((out / "model.safetensors.index.json").read_text())
    stored = {path.name: fk.load(path) for path in out.glob("*.safetensors")}
    assert index["weight_map"] == {key: shard for shard, arrays in stored.items() for key in arrays}
    assert index["metadata"]["total_size"] == sum(x.nbytes for arrays in stored.values() for x in arrays.values())


def test_fused_layers_share_the_tensor_scale_of_their_largest(tmp_path, rng):
    tensors = llama(rng)
    tensors[V][-1, -1] = -3
    with fk.open_checkpoint(convert(save_folder(tmp_path / "model", tensors), "nvfp4")) as checkpoint:
        assert_allclose([checkpoint[name].packed.tensor_scale for name in (Q, K, V)], 448 * 6 / 3)
        assert checkpoint[UP].packed.tensor_scale == checkpoint[UP.replace("up", "gate")].packed.tensor_scale > 9000


@pytest.mark.parametrize("fused", [("gate_proj", "up_proj"), ("to_q", "to_k", "to_v"), ("wq_a", "wkv")])
def test_fused_layers_with_tensor_scales_of_their_own_get_one(fused, tmp_path, rng):
    tensors, names = {}, [f"model.layers.0.attn.{layer}.weight" for layer in fused]
    for name, divisor in zip(names, (4096, 2048, 1024), strict=False):
        x = rng.uniform(-1, 1, (16, 64)).astype(np.float32)
        codes, scale, *_ = fk.quantize(x / abs(x).max() * 2688, "nvfp4").packed
        tensors |= {f"{name}_packed": codes, f"{name}_scale": scale, f"{name}_global_scale": np.float32([divisor])}
    source = save_folder(tmp_path / "model", tensors)
    before, after = fk.open_checkpoint(source), fk.open_checkpoint(convert(source, "nvfp4", "--unchecked"))
    assert {after[name].packed.tensor_scale.item() for name in names} == {4096 / 2 ** (len(names) - 1)}
    for name in names:
        assert_array_equal(real(after[name]), real(before[name]))


def test_the_method_is_honoured(tmp_path, rng):
    x = llama(rng)[UP]
    folder = save_folder(tmp_path / "model", {UP: x})
    for to, method in ("int4", "mse"), ("mxfp4", "minmax"):
        actual = real(fk.open_checkpoint(convert(folder, to, "--method", method))[UP])
        assert_array_equal(actual, real(fk.quantize(x, to, method=method)))


@pytest.mark.parametrize("layout", ["ModelOpt", "weight_scale_inv", "int4 with zero points"])
def test_one_quantization_becomes_another(layout, tmp_path, rng):
    parts, values = LAYOUTS[layout](rng)
    tensors = {name + suffix: part for name in (DOWN, "lm_head.weight") for suffix, part in parts.items()}
    tensors[DOWN.replace("weight", "input_scale")] = np.float32([1])
    tensors |= {"attn.k_scale": np.float32([1]), "attn.q_scale": np.ones(4), "mlp.output_scale": np.ones(1)}
    folder = save_folder(tmp_path / "model", tensors, quantization_config={"quant_method": "fp8"})
    with fk.open_checkpoint(convert(folder, "nvfp4")) as checkpoint:
        assert checkpoint.keys() == {DOWN, "lm_head.weight", "attn.q_scale", "mlp.output_scale"}
        assert_array_equal(checkpoint["lm_head.weight"], values.astype(BF16))
        expected = values if layout == "ModelOpt" else real(fk.quantize(values.astype(BF16), "nvfp4", method="mse"))
        assert_allclose(real(checkpoint[DOWN]), expected, rtol=3e-7)
    assert config_of(convert(folder, "fp16")) == {"model_type": "llama", "dtype": "float16"}


def test_skipping_a_layer_leaves_those_fused_with_it(tmp_path, rng, capsys):
    tensors = llama(rng)
    tensors["model.layers.10.mlp.down_proj.weight"] = tensors[DOWN]
    out = convert(
        save_folder(tmp_path / "model", tensors), "int8", "--skip", "layers.1", "*.0.*.k_proj", "--skip", "re:.*o_proj$"
    )
    assert quantized(out) == {name for name in tensors if "mlp" in name and ".1." not in name}
    assert is_ignored(out, "model.layers.0.self_attn.q_proj") and is_ignored(out, "layers.1.mlp.up_proj")
    assert not is_ignored(out, "model.layers.10.mlp.down_proj") and is_ignored(out, "score")
    assert re.search(r"fused.*q_proj.*v_proj", capsys.readouterr().out)


def declared_block(folder, layer):
    groups = config_of(folder)["quantization_config"]["config_groups"].values()
    [group] = [each for each in groups if matches(each["targets"], layer)] or list(groups)[:1]
    return group["weights"].get("group_size") or group["weights"].get("block_structure") or "row"


@pytest.mark.parametrize(
    ("to", "options", "model_type", "blocks"),
    [
        ("int4", (), "llama", {UP: 64, DOWN: 128, ODD: 32}),
        ("int4", ("--block", "64"), "llama", {UP: 64, DOWN: 64, ODD: 32}),
        ("int4", (), "falcon", {UP: 32, DOWN: 32, ODD: 32}),  # It is decoded while loading, by one scheme.
        ("fp8_block", (), "llama", {UP: "row", DOWN: [128, 128], ODD: "row"}),
    ],
)
def test_a_layer_gets_the_largest_block_that_fits(to, options, model_type, blocks, tmp_path, rng):
    tensors = llama(rng, width=192) | {ODD: rng.normal(size=(192, 96)).astype(BF16)}
    out = convert(save_folder(tmp_path / "model", tensors, model_type=model_type), to, *options)
    assert len(quantized(out)) == 14
    for name, block in blocks.items():
        assert declared_block(out, name.removesuffix(".weight")) == block
        expected = {64: (64,), 32: (32,), 128: (128,), "row": "row"}[block] if block != [128, 128] else (128, 128)
        assert fk.open_checkpoint(out)[name].scheme.block_shape == expected


def test_zero_points(tmp_path, rng):
    x = rng.normal(0.1, 0.05, (203, 256)).astype(BF16)  # Its rows fill neither words nor slabs.
    x[:50] = abs(x[:50])  # The first slabs have only zeros for zero points.
    expected = real(fk.quantize(x, fk.Scheme("uint4", 128, None, zero_point=True)))
    fk.save(tmp_path / "x.safetensors", {UP: x})
    for source in tmp_path / "x.safetensors", save_folder(tmp_path / "model", {UP: x}):
        out = convert(source, "int4", "--zero-points", "--method", "MINMAX")
        assert_array_equal(real(fk.open_checkpoint(out)[UP]), expected)
    assert config_of(out)["quantization_config"]["config_groups"]["group_0"]["weights"]["symmetric"] is False


def test_four_bits_narrow_a_float32_embedding_and_head(tmp_path, rng):
    tensors = llama(rng, dtype=np.float32) | {"wpe.weight": rng.random((8, 128), np.float32)}
    folder = save_folder(tmp_path / "model", tensors, dtype=None)
    out = convert(folder, "int4", "--skip", "lm_head")
    assert config_of(out)["dtype"] == "float32"
    for name, dtype in {"model.embed_tokens": BF16, "lm_head": np.float32, "wpe": np.float32}.items():
        assert_array_equal(
            fk.open_checkpoint(out)[f"{name}.weight"], tensors[f"{name}.weight"].astype(dtype), strict=True
        )


def test_convert_from_python(tmp_path, rng, capsys):
    tensors = llama(rng)
    report = fk.convert(str(save_folder(tmp_path / "model", tensors)), tmp_path / "out", "INT8", skip="down_proj")
    assert report.size == sum(file.stat().st_size for file in (tmp_path / "out").iterdir())
    stored = sum(x.nbytes for x in fk.load(tmp_path / "out" / "model.safetensors").values())
    assert report.bits == 8 * stored / sum(x.size for x in tensors.values())
    assert report.errors.keys() == quantized(tmp_path / "out") == tensors.keys() - report.left.keys()
    assert report.left[DOWN] == "named by --skip" and 0.005 < report.errors[UP] < 0.008 and not capsys.readouterr().out
    for options, said in ({"method": "best"}, "'minmax' or 'mse'"), ({"block": 48}, "128, 64"), ({"skip": [1]}, "list"):
        with pytest.raises(fk.ValidationError, match=said):
            fk.convert(tmp_path / "model", tmp_path / "other", "int4", **options)


def test_routers_stay_and_experts_go_only_where_they_load(tmp_path, rng, capsys):
    x = llama(rng)[UP]
    router, expert = "model.layers.0.mlp.gate.weight", "model.layers.0.mlp.experts.0.up_proj.weight"
    folder = save_folder(tmp_path / "model", {router: x, expert: x, DOWN: x}, model_type="qwen3_moe")
    assert "misread experts" in refusal(capsys, folder, "nvfp4")
    assert "misread experts" in refusal(capsys, folder, "int4", "--zero-points")
    assert "merges" in refusal(capsys, folder, "int4", "--skip", "experts")
    assert quantized(convert(folder, "int4")) == quantized(convert(folder, "nvfp4", "--unchecked")) == {expert, DOWN}


@pytest.mark.parametrize(
    ("model_type", "name", "to", "options", "said"),
    [
        ("gpt2", "h.0.attn.c_attn.weight", "int8", (), "Conv1D"),
        ("novel", "blocks.0.table.weight", "int8", (), "not known to load"),
        ("llama", "lm_head.weight", "int8", (), "no tensor can be converted"),
        ("llama", UP, "nf4", (), "converts to int8"),
        ("llama", UP, "int8", ("--skip", "qproj"), "matches no tensor"),
        ("llama", UP, "int8", ("--skip", "re:("), "not a regular expression"),
        ("llama", UP, "float16", ("--method", "mse"), "has none"),
        ("llama", UP, "nvfp4", ("--block", "32"), "is fixed"),
        ("llama", UP, "int8", ("--zero-points",), "is for int4"),
        ("llama", UP, "int8", ("--pure",), "is for GGUF"),
    ],
)
def test_refusals(model_type, name, to, options, said, tmp_path, rng, capsys):
    folder = save_folder(tmp_path / "model", {name: llama(rng)[UP]}, model_type=model_type)
    assert said in refusal(capsys, folder, to, *options)


@pytest.mark.parametrize(
    ("to", "value"), [("int8", np.nan), ("mxfp4", np.nan), ("mxfp4", np.inf), ("nvfp4", np.nan), ("float16", 1e5)]
)
def test_a_value_that_the_target_cannot_hold_stops_it(to, value, tmp_path, rng, capsys):
    tensors = llama(rng)
    tensors[UP][200, 3] = value
    assert UP in refusal(capsys, save_folder(tmp_path / "model", tensors), to)


def test_floats_are_rounded_once_and_the_other_files_come_along(tmp_path, rng):
    tensors = llama(rng, dtype=np.float32) | {
        "ids": np.arange(5),
        "mask": np.float32([0, -np.inf]),
        "x.A_log": np.float32([0.1]),
    }
    folder = save_folder(tmp_path / "model", tensors, dtype="float32", text_config={"torch_dtype": "float32"})
    (folder / "1_Pooling").mkdir(), (folder / "onnx").mkdir()
    for name in "tokenizer.json", "1_Pooling/config.json", "pytorch_model.bin", "onnx/model.onnx":
        (tmp_path / "blob").write_text("{}")
        # A hub's cache has links, except on Windows.
        (Path.hardlink_to if sys.platform == "win32" else Path.symlink_to)(folder / name, tmp_path / "blob")
    for to in "float16", "bfloat16":
        out = convert(folder, to)
        for name, x in fk.load(out / "model.safetensors").items():
            assert_array_equal(
                x, tensors[name] if name in ("ids", "x.A_log") else tensors[name].astype(to), strict=True
            )
        assert config_of(out) == {"model_type": "llama", "dtype": to, "text_config": {"torch_dtype": to}}
    found = {path.relative_to(out).as_posix() for path in out.rglob("*.*") if not path.is_symlink()}
    assert found == {"config.json", "model.safetensors", "tokenizer.json", "1_Pooling/config.json"}
    for to, is_decoded_on_load in ("int8", False), ("mxfp4", True):
        config = config_of(convert(folder, to))
        assert config["dtype"] == "float32" and ("dequantize" in config["quantization_config"]) == is_decoded_on_load


QUICK = "nvfp4", "fp8_block", "q8_0"


@pytest.mark.parametrize("to", [pytest.param(name, marks=[pytest.mark.full] * (name not in QUICK)) for name in SCHEMES])
def test_a_single_file_takes_any_scheme(to, tmp_path, rng):
    x = rng.normal(size=(300, 256)).astype(BF16)
    fk.save(tmp_path / "x.safetensors", {"w": x, "embed.weight": x, "bias": x[0]}, metadata={"by": "me"})
    out = convert(tmp_path / "x.safetensors", to)
    assert quantized(out) == {"w"} and fk.open_checkpoint(out).metadata == {"by": "me"}
    assert_array_equal(real(fk.load(out)["w"]), real(fk.quantize(x, to)))


def test_a_single_file_takes_float8_without_scales(tmp_path, rng, capsys):
    x, path = rng.normal(size=(8, 32)).astype(np.float32), tmp_path / "x.safetensors"
    fk.save(path, {"w": x * 1000})
    assert "overflows float8_e4m3fn" in refusal(capsys, path, "float8_e4m3fn")
    # The refusal's traceback may still map the first file, which Windows then cannot replace.
    fk.save(path := tmp_path / "y.safetensors", {"w": x, "bias": x[0]})
    result = fk.load(convert(path, "float8_e5m2"))
    assert_array_equal(result["w"], x.astype("float8_e5m2"), strict=True)
    assert_array_equal(result["bias"], x[0], strict=True)


@pytest.mark.parametrize("to", ["q8_0", "q4_0", "bfloat16"])
def test_gguf_has_its_packages_bytes_and_the_sources_metadata(to, tmp_path, rng):
    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    embedding = gguf.quantize(normal(5, 64), TensorType.Q8_0), TensorType.Q8_0
    linear = {"blk.0.attn_q.weight": normal(99, 64).astype(np.float16), "blk.0.ffn_up_exps.weight": normal(3, 70, 64)}
    others = {f"blk.0.{name}.weight": normal(3, 64) for name in ("ffn_gate_inp", "ssm_conv1d", "time_mix_w1")}
    others |= {"blk.0.attn_norm.weight": normal(63), "blk.0.ssm_a": normal(2, 64)}
    source = save_gguf(tmp_path / "x.gguf", {"token_embd.weight": embedding} | linear | others, VALUES)
    before, after, kind = (
        gguf.GGUFReader(source),
        gguf.GGUFReader(convert(source, to, "--pure")),
        TensorType[to.upper().replace("FLOAT", "F")],
    )
    for key in "general.architecture", *(key for key, *_ in VALUES):
        assert list(map(bytes, after.fields[key].parts)) == list(map(bytes, before.fields[key].parts))
    assert after.fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{kind.name}"]
    for old, new in zip(before.tensors, after.tensors, strict=True):
        changes = old.name in linear or (old.name == "token_embd.weight" and to != "q8_0")
        assert (new.name, new.tensor_type) == (old.name, kind if changes else old.tensor_type)
        assert_array_equal(
            new.data, gguf.quantize(gguf.dequantize(old.data, old.tensor_type), kind) if changes else old.data
        )
