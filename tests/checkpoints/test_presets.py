"""Each tensor of a GGUF file gets the type that llama-quantize would give it."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as ValueType
from numpy.testing import assert_array_equal

import fastk as fk
from fastk.checkpoints.conversion import Conversion
from fastk.checkpoints.gguf_presets import PRESETS
from fastk.checkpoints.writer import Request
from tests.checkpoints.models import convert, failure, real, refusal, save_gguf, save_imatrix

ATTENTION = "attn_q attn_k attn_v attn_output"
DENSE, EXPERTS = "ffn_gate ffn_up ffn_down", "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps"
#: For each model: its architecture, its layers' matrices, and settings.
MODELS = {
    "llama": ("llama", f"{ATTENTION} {DENSE}", {}),
    "tied, with narrow rows": ("llama", f"{ATTENTION} {DENSE}", {"width": 288, "is_tied": True, "shared_heads": 8}),
    "widths that no block divides": ("llama", f"{ATTENTION} {DENSE}", {"width": 272, "depth": 3}),
    "70 billion": ("qwen2", f"{ATTENTION} {DENSE}", {"depth": 80}),
    "mixtral": ("llama", f"{ATTENTION} {EXPERTS}", {"experts": 8}),
    "shared experts": ("qwen2moe", f"{ATTENTION} {EXPERTS} ffn_down_shexp ffn_gate_inp_shexp", {"experts": 4}),
    "falcon": ("falcon", "attn_qkv attn_output ffn_up ffn_down", {"depth": 33, "shared_heads": 1}),
    "gpt2": ("gpt2", "attn_qkv attn_output ffn_up ffn_down", {"shared_heads": 8, "is_tied": True}),
    "t5": ("t5", f"{ATTENTION} attn_rel_b cross_attn_v {DENSE}", {"prefix": "dec.blk"}),
}


def save_model(
    path, architecture, matrices, width=256, depth=17, shared_heads=2, experts=0, is_tied=False, prefix="blk"
):
    def tensor(name):
        shape = (experts, 2) if "exps" in name else (1,) if "inp_shexp" in name else (2,)
        return np.ones((*shape, 256 if "down" in name else width), np.float16)

    names = ["token_embd", "position_embd", *["output"] * (not is_tied)]
    names += [f"{prefix}.{n}.{name}" for n in range(depth) for name in matrices.split()]
    numbers = {"block_count": depth, "context_length": 64, "embedding_length": width, "feed_forward_length": 256}
    numbers |= {
        "attention.head_count": 8,
        "attention.head_count_kv": shared_heads,
        "attention.relative_buckets_count": 2,
    }
    numbers |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    values = [(f"{architecture}.{key}", number, ValueType.UINT32) for key, number in numbers.items()]
    values += [(f"{architecture}.attention.layer_norm_{rms}epsilon", 1e-5, ValueType.FLOAT32) for rms in ("", "rms_")]
    tensors = {f"{name}.weight": tensor(name) for name in names} | {"output_norm.weight": np.ones(width, np.float32)}
    return save_gguf(path, tensors, values, architecture)


def planned(source, to, **options):
    """The types that a conversion would write."""
    with fk.open_checkpoint(source) as checkpoint:
        decisions = Conversion(checkpoint, source.with_name("plan.gguf"), Request(to, **options)).decisions
    return {each.name.removesuffix(".weight"): str(each.storage) for each in decisions}


def types_in(path):
    return {name.removesuffix(".weight"): str(x.storage) for name, x in fk.open_checkpoint(path).weights.items()}


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp on PATH")
@pytest.mark.parametrize("model", MODELS)
def test_each_tensor_has_the_type_that_llama_quantize_gives(model, tmp_path):
    architecture, matrices, settings = MODELS[model]
    source, theirs = save_model(tmp_path / "x.gguf", architecture, matrices, **settings), tmp_path / "theirs.gguf"
    imatrix = save_imatrix(tmp_path / "imatrix.gguf", {"token_embd": (np.ones((1, settings.get("width", 256))), [1])})
    cases = [(preset, [], {}) for preset in [*PRESETS, "q4_k"]] + [("q4_k_m", ["--pure"], {"pure": True})]
    cases += [(preset, ["--imatrix", imatrix], {"imatrix": imatrix}) for preset in ("q4_0", "q5_0", "iq4_nl", "iq4_xs")]
    for preset, arguments, options in cases:
        subprocess.run(["llama-quantize", *arguments, source, theirs, preset, "1"], check=True, capture_output=True)
        assert planned(source, preset, **options) == types_in(theirs), (preset, options)


def test_q4_k_m(tmp_path):
    types = planned(save_model(tmp_path / "x.gguf", *MODELS["llama"][:2]), "Q4_K")
    favoured = {f"blk.{n}.{name}" for n in (0, 1, 4, 7, 10, 13, 14, 15, 16) for name in ("attn_v", "ffn_down")}
    assert {name for name in types if types[name] == "q6_k"} == favoured | {"output"}
    assert {name for name in types if "float" in types[name]} == {"position_embd", "output_norm"}
    assert types["token_embd"] == types["blk.2.attn_v"] == "q4_k"


def test_a_width_that_256_does_not_divide_falls_back(tmp_path):
    source = save_model(tmp_path / "x.gguf", "llama", "attn_q ffn_down", width=4544, depth=1, is_tied=True)
    types = planned(source, "q4_k_s")
    assert (types["token_embd"], types["blk.0.attn_q"], types["blk.0.ffn_down"]) == ("q8_0", "q5_0", "q4_k")


def test_each_expert_has_its_own_importance(tmp_path, rng, small_slabs, capsys):
    name, x = "blk.0.ffn_up_exps", rng.normal(size=(3, 100, 64)).astype(np.float32)
    source = save_gguf(tmp_path / "x.gguf", {f"{name}.weight": x, "blk.0.attn_q.weight": x[0]})
    sums = np.float32(rng.uniform(0, 1, (3, 64)) ** 8)
    imatrix = save_imatrix(tmp_path / "imatrix.gguf", {name: (sums, [4, 0, 2])})  # No token reached the second.
    with fk.open_checkpoint(convert(source, "iq4_nl", "--imatrix", imatrix)) as result:
        for expert, importance in enumerate([sums[0] / 4, np.ones(64, np.float32), sums[2] / 2]):
            expected = fk.quantize(x[expert], "iq4_nl", importance=importance)
            assert_array_equal(result[f"{name}.weight"][expert].packed.codes, expected.packed.codes)
        assert result.metadata["quantize.imatrix.file"] == "imatrix.gguf"
    assert "no importance for 1 tensors, such as blk.0.attn_q" in capsys.readouterr().out
    assert "is the source" in failure(
        capsys, "convert", source, imatrix, "--to", "q4_0", "--imatrix", imatrix, "--force"
    )
    assert "has none" in refusal(capsys, source, "f16", "--imatrix", imatrix)
    assert "minmax" in refusal(capsys, source, "q4_0", "--imatrix", imatrix, "--method", "minmax")
    for said, entries in {
        "another model": {name: (sums[:2], [1, 1])},
        "not finite": {name: (sums * np.nan, [1, 1, 1])},
        "no importance for any": {"other": (sums, [1, 1, 1])},
    }.items():
        assert said in refusal(capsys, source, "q4_0", "--imatrix", save_imatrix(tmp_path / said[:5], entries))
    (tmp_path / "old.dat").write_bytes(bytes(20))
    assert "--in-file" in refusal(capsys, source, "q4_0", "--imatrix", tmp_path / "old.dat")


def test_without_importance_a_search_spares_large_weights(tmp_path, rng, capsys):
    name, x = "blk.0.attn_q.weight", rng.standard_t(4, (200, 64)).astype(np.float32)
    x[0] = 0
    source, large = save_gguf(tmp_path / "x.gguf", {name: x}), abs(x) > 3
    plain = real(fk.open_checkpoint(convert(source, "iq4_nl", "--method", "mse"))[name])
    assert_array_equal(plain, real(fk.quantize(x, "iq4_nl")))
    sparing = real(fk.open_checkpoint(convert(source, "iq4_nl", "--force"))[name])
    assert np.sum((sparing - x)[large] ** 2) < 0.8 * np.sum((plain - x)[large] ** 2)
    assert np.sum((sparing - x) ** 2) < 1.05 * np.sum((plain - x) ** 2)
    for value in np.nan, np.inf:
        x[5, 5] = value
        assert "NaN or infinity" in refusal(capsys, save_gguf(tmp_path / f"{value}.gguf", {name: x}), "iq4_nl")


def test_type_pure_and_skip(tmp_path, capsys):
    source = save_model(tmp_path / "x.gguf", "llama", "attn_q ffn_down", depth=2)
    out = convert(source, "Q4_0", "--pure", "--type", "blk.1=Q8_0", "--type", "down=f32", "--skip", "token_embd")
    assert types_in(out) == types_in(source) | {
        "output": "q4_0",
        "blk.0.attn_q": "q4_0",
        "blk.0.ffn_down": "float32",
        "blk.1.attn_q": "q8_0",
        "blk.1.ffn_down": "q8_0",
    }
    assert fk.open_checkpoint(out).metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0
    for given, said in ("norm=q8_0", "must keep"), ("ffn_up=q8_0", "matches no"), ("attn_q=q4_k_m", "names no type"):
        assert said in refusal(capsys, source, "q4_0", "--type", given)


@pytest.mark.parametrize(
    ("architecture", "converted", "protected"),
    [
        ("clip", "v.blk.0.attn_q a.blk.1.ffn_up", "mm.input_projection mm.0 v.patch_embd v.sam.neck.0 a.conv1d.1"),
        ("lfm2", "blk.0.shortconv.in_proj", "blk.0.shortconv.conv blk.0.indexer.proj blk.0.engram_gate output_hc_fn"),
        ("rwkv7", "blk.0.time_mix_key", "blk.0.time_mix_a1 blk.0.time_mix_lerp_fused blk.0.time_mix_decay_w1"),
        ("glm5-next", "blk.0.attn_q_a", "blk.0.attn_k_b blk.0.ssm_beta blk.0.ssm_conv1d_q blk.0.attn_q_norm"),
    ],
)
def test_what_llama_cpp_needs_in_floats_is_left(architecture, converted, protected, tmp_path):
    tensors = {f"{name}.weight": np.ones((2, 32), np.float16) for name in f"{converted} {protected}".split()}
    source = save_gguf(tmp_path / "x.gguf", tensors, architecture=architecture)
    for to in "q8_0", "bfloat16":
        assert planned(source, to) == dict.fromkeys(converted.split(), to) | dict.fromkeys(protected.split(), "float16")
