"""A result is one that transformers and vLLM read correctly, with all that belongs to it, or it is refused."""

import sys

import numpy as np
import pytest

import fastk as fk
from tests.checkpoints.models import (
    BF16,
    DOWN,
    UP,
    config_of,
    convert,
    failure,
    is_ignored,
    llama,
    quantized,
    refusal,
    save_folder,
)

X = np.linspace(-1, 1, 128 * 128).reshape(128, 128).astype(BF16)
LAYER = "model.layers.0"


def test_one_file_of_a_model_is_not_quantized(tmp_path, rng, capsys):
    file = save_folder(tmp_path / "model", llama(rng)) / "model.safetensors"
    assert "convert the folder" in refusal(capsys, file, "int8")
    assert fk.load(convert(file, "f16"))[UP].dtype == np.float16
    fk.save(loose := tmp_path / "loose.safetensors", fk.load(file))
    assert "convert a folder" in failure(capsys, "convert", loose, file, "--to", "int8", "--force")
    assert UP in quantized(convert(loose, "int8"))


@pytest.mark.parametrize("names", [("q_proj.lora_A", "q_proj.lora_B"), ("to_q.lora_down", "to_q.lora_up")])
def test_an_adapter_stays_in_floats(names, tmp_path, capsys):
    folder, tensors = tmp_path / "adapter", {f"base_model.{LAYER}.{name}.weight": X for name in names}
    folder.mkdir(), (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    fk.save(folder / "adapter_model.safetensors", tensors), fk.save(tmp_path / "style.safetensors", tensors)
    for source in folder, tmp_path / "style.safetensors":
        for to in "fp8", "int8":
            assert "is an adapter" in refusal(capsys, source, to)
        assert {x.dtype.name for x in fk.open_checkpoint(convert(source, "f16")).values()} == {"float16"}


@pytest.mark.parametrize(
    ("model_type", "stacked", "in_vllm"),
    [
        ("gpt_oss", "mlp.experts.gate_up_proj", "mlp.experts.0.gate_proj"),
        ("granitemoehybrid", "block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.0.gate_proj"),
    ],
)
def test_stacked_experts_are_ignored(model_type, stacked, in_vllm, tmp_path):
    shared, single = f"{LAYER}.mlp.shared_experts.up_proj", "mtp.layers.0.mlp.experts.0.up_proj"
    tensors = {f"{LAYER}.{stacked}": X.reshape(2, 64, 128), f"{shared}.weight": X, f"{single}.weight": X}
    out = convert(save_folder(tmp_path / "model", tensors, model_type=model_type), "int8")
    assert r"re:.*\.experts\." in config_of(out)["quantization_config"]["ignore"]
    assert is_ignored(out, f"{LAYER}.{in_vllm}") and is_ignored(out, single)
    assert quantized(out) == {f"{shared}.weight"} and not is_ignored(out, shared)


def test_fp8_experts_declare_dynamic_activations_and_a_router_has_both_its_names(tmp_path):
    expert = f"{LAYER}.block_sparse_moe.experts.0.w1"
    tensors = {f"{expert}.weight": X, f"{LAYER}.block_sparse_moe.gate.weight": X[:2]}
    out = convert(save_folder(tmp_path / "model", tensors, model_type="phimoe"), "fp8")
    [group] = config_of(out)["quantization_config"]["config_groups"].values()
    assert group["input_activations"].items() >= {"type": "float", "strategy": "token", "dynamic": True}.items()
    assert is_ignored(out, f"{LAYER}.mlp.router") and is_ignored(out, f"{LAYER}.block_sparse_moe.gate")
    assert not is_ignored(out, expert)


def test_blocks_of_fp8_do_not_straddle_fused_layers(tmp_path):
    rows = {"in_proj_a": 32, "in_proj_b": 32, "q_a_proj": 128, "kv_a_proj_with_mqa": 64}
    tensors = {f"{LAYER}.attn.{layer}.weight": X[:count] for layer, count in rows.items()}
    out = convert(save_folder(tmp_path / "model", tensors, model_type="qwen3_5"), "fp8_block")
    assert quantized(out) == {name for name in tensors if "in_proj" not in name}  # The last of a group may be ragged.
    assert is_ignored(out, f"{LAYER}.attn.in_proj_a") and is_ignored(out, f"{LAYER}.attn.in_proj_b")


def test_layers_that_vllm_has_only_in_floats_are_left(tmp_path):
    left = [f"{LAYER}.{layer}" for layer in ("eh_proj", "attn.indexer.weights_proj", "attn.indexer.wk")]
    tensors = {f"{layer}.weight": X for layer in left} | {DOWN: X}
    out = convert(save_folder(tmp_path / "model", tensors, model_type="deepseek_v32"), "int8")
    assert quantized(out) == {DOWN} and all(is_ignored(out, layer) for layer in left)


def test_the_record_of_pruned_experts_is_kept(tmp_path, capsys):
    pruned = {"method": "prune", "num_experts": [3, None]}
    declared = {"quant_method": "compressed-tensors", "format": "fakequant", "moe_sparsity_config": pruned}
    folder = save_folder(tmp_path / "model", {DOWN: X}, quantization_config=declared)
    assert "moe_sparsity_config" in refusal(capsys, folder, "f16")
    assert config_of(convert(folder, "int8"))["quantization_config"]["moe_sparsity_config"] == pruned


def test_other_weights_are_left_out_or_listed(tmp_path):
    folder = tmp_path / "model"
    (folder / "2_Dense").mkdir(parents=True)
    fk.save(folder / "diffusion_pytorch_model.safetensors", {DOWN: X})
    for name in "diffusion_pytorch_model.bin", "adapter_model.bin", "2_Dense/pytorch_model.bin":
        (folder / name).touch()
    assert fk.convert(folder, tmp_path / "out", "f16").notes == [
        "Not copied, since they hold or describe the old weights: diffusion_pytorch_model.bin.",
        "Copied without converting any weights in them: 2_Dense/pytorch_model.bin, adapter_model.bin.",
    ]
    assert {file.name for file in (tmp_path / "out").rglob("*.bin")} == {"adapter_model.bin", "pytorch_model.bin"}


@pytest.mark.skipif(sys.platform == "win32", reason="makes symbolic links")
def test_links_are_followed_or_refused(tmp_path, capsys):
    folder = save_folder(tmp_path / "model", {DOWN: X})
    (folder / "parts").mkdir(), (tmp_path / "far").mkdir(), (tmp_path / "far" / "vocab.txt").write_text("a")
    (folder / "parts" / "linked").symlink_to(tmp_path / "far")
    assert (convert(folder, "f16") / "parts" / "linked" / "vocab.txt").read_text() == "a"
    for target, said in (tmp_path / "gone", "broken link"), (tmp_path, "folder that holds it"):
        (folder / "link").symlink_to(target)
        assert said in refusal(capsys, folder, "f16")
        (folder / "link").unlink()
