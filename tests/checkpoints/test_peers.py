"""Real models, and the programs that load them."""

import contextlib
import pydoc_data.topics
import re
import shutil
import subprocess

import pytest

import fastk as fk
from examples.model_quality import compress, save_compressed
from fastk.checkpoints import model_types
from tests.checkpoints.models import quantized, real, run, save_folder
from tests.checkpoints.test_converting import TARGETS

pytestmark = pytest.mark.full
pytest.importorskip("compressed_tensors")
import torch  # noqa: E402
import transformers  # noqa: E402
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme  # noqa: E402

from tests.checkpoints import peers  # noqa: E402
from tools import survey_models  # noqa: E402

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = {
    "int8": "W8A8",
    "int4": "W4A16",
    "fp8": "FP8_DYNAMIC",
    "fp8_block": "FP8_BLOCK",
    "mxfp4": "MXFP4A16",
    "mxfp8": "MXFP8A16",
    "nvfp4": "NVFP4A16",
}
#: Plain English that every Python has.
TEXT = " ".join((pydoc_data.topics.topics["objects"] + pydoc_data.topics.topics["naming"]).split())


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)


def weights_of(model):
    model.hf_quantizer.compressor.decompress_model(model)
    return {name: x.detach() for name, x in model.named_parameters() if name.endswith("weight")}


def distance(actual, expected):
    actual, expected = actual.detach().float(), expected.detach().float()
    return 0 if torch.equal(actual, expected) else float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("weights", "format"),
    [
        *((preset, None) for preset in (*PRESETS.values(), "W4A16_ASYM", "W8A16", "FP8")),
        ("W8A8", "int-quantized"),
        (QuantizationArgs(num_bits=8, strategy="channel", symmetric=False), "int-quantized"),
        (QuantizationArgs(num_bits=8, group_size=32, symmetric=False), None),
        (QuantizationArgs(num_bits=4, strategy="channel", symmetric=False), None),
        (QuantizationArgs(num_bits=4, strategy="tensor", symmetric=False), None),
    ],
    ids=lambda value: str(value)[:60],
)
def test_what_compressed_tensors_wrote_reads_back_with_its_values(weights, format, out):
    save_compressed(peers.tiny(), out, weights, format=format)
    with fk.open_checkpoint(out) as checkpoint:
        expected = weights_of(peers.loaded(out))
        assert checkpoint.keys() == expected.keys() and len(quantized(out)) == 14
        for name, x in expected.items():
            assert torch.equal(torch.from_numpy(real(checkpoint[name])).bfloat16(), x), name


def test_blocks_and_inverse_scales_read_as_in_transformers(out):
    from transformers.integrations import finegrained_fp8, mxfp4

    torch.manual_seed(0)
    blocks, exponents = (torch.randint(*each, dtype=torch.uint8) for each in [(256, (2, 64, 2, 16)), (130, (2, 64, 2))])
    codes, scales = torch.randn(256, 384).to(torch.float8_e4m3fn), torch.rand(2, 3)
    tensors = {
        "down_proj_blocks": blocks,
        "down_proj_scales": exponents | 64,
        "weight": codes,
        "weight_scale_inv": scales,
    }
    run(
        "convert",
        save_folder(out, {name: fk.from_torch(x) for name, x in tensors.items()}),
        out.with_name("plain"),
        "--to",
        "bf16",
    )
    plain = peers.load_file(out.with_name("plain") / "model.safetensors")
    assert torch.equal(plain["down_proj"], mxfp4.convert_moe_packed_tensors(blocks, exponents | 64))
    assert torch.equal(
        plain["weight"], finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)
    )


@pytest.mark.parametrize("to", TARGETS)
@torch.no_grad()
def test_a_real_model_is_as_good_as_the_peers(to, out):
    folder, block = peers.hub(SMOL), ("--block", "64") * (to in ("int4", "fp8_block"))  # Its width is 576.
    run("convert", folder, out, "--to", to, *block)
    assert len(quantized(out)) == 210
    tokens = transformers.AutoTokenizer.from_pretrained(out)(TEXT, return_tensors="pt").input_ids[:, :1024]
    ours, theirs = peers.loaded(out), peers.loaded(folder)
    weights_of(ours)
    arguments = preset_name_to_scheme(PRESETS[to], []).weights
    if block:
        arguments = arguments.model_copy(update={"group_size": 64} if to == "int4" else {"block_structure": [64, 64]})
    compress(theirs, arguments).decompress_model(theirs)
    losses = [
        torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:], reduction="none")
        for model in map(torch.nn.Module.float, (ours, theirs))  # A CPU is slow in bfloat16.
    ]
    print(f"{to}: perplexity {losses[0].mean().exp():.2f}, and {losses[1].mean().exp():.2f} by compressed-tensors")
    excess = losses[0] - losses[1]
    assert excess.mean() < 3 * excess.std() / len(excess) ** 0.5


@pytest.mark.parametrize(
    ("name", "auto", "refused"),
    [
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, TARGETS),
        ("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM, ()),
        ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM, ()),
    ],
)
@torch.no_grad()
def test_other_architectures_convert_or_are_refused(name, auto, refused, out):
    folder = peers.hub(name)
    inputs = dict(transformers.AutoTokenizer.from_pretrained(folder)(TEXT[:100], return_tensors="pt"))
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if "t5" in name else {}
    expected = auto.from_pretrained(folder)(**inputs).logits
    for to in *TARGETS, "bfloat16":
        with pytest.raises(SystemExit) if to in refused else contextlib.nullcontext():
            run("convert", folder, out, "--to", to, "--force")
        if to not in refused:
            model = peers.loaded(out, auto)
            if "t5" in name:  # This runs the encoder by itself.
                assert model.generate(inputs["input_ids"], max_new_tokens=2).numel() == 3
            assert to != "int4" or (out / "model.safetensors").stat().st_size < 2 * model.num_parameters()
            assert distance(model(**inputs).logits, expected) < (0.3 if "4" in to else 0.1), to


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("model_type", ["llama", "mixtral", "qwen2_moe"])
def test_transformers_loads_the_values_that_fastk_reads(model_type, to, out):
    original = peers.tiny(model_type, num_experts=4, moe_intermediate_size=256, shared_expert_intermediate_size=256)
    original.save_pretrained(out / "source")
    arguments = "convert", out / "source", out / to, "--to", to
    if model_type != "llama" and to in ("nvfp4", "mxfp8", "fp8_block"):
        with pytest.raises(SystemExit):
            run(*arguments)
        run(*arguments, "--unchecked")
        with pytest.raises((AssertionError, RuntimeError)):  # Once this no longer fails, the refusal can go.
            name = "model.layers.0.mlp.experts.down_proj"
            assert distance(peers.loaded(out / to).get_parameter(name), original.get_parameter(name)) < 0.2
        return
    run(*arguments)
    run("convert", out / to, out / "back", "--to", "bfloat16")
    expected = dict(peers.loaded(out / "back").named_parameters())
    eager = peers.loaded(out / to, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    lazy = peers.loaded(out / to)
    lazy(torch.tensor([[1, 2]]))
    for model in eager, lazy:
        for name, x in expected.items():  # transformers rounds float32 scales to the model's type.
            assert distance(model.get_parameter(name), x) <= (2**-7 if to in ("int8", "fp8", "fp8_block") else 0), name


@pytest.mark.parametrize("options", ["int4", "int4 --zero-points", "fp8_block"])
@pytest.mark.parametrize("model_type", ["llama", "falcon", "qwen3_moe"])
def test_transformers_loads_smaller_blocks_and_zero_points(model_type, options, out):
    sizes = {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 3, "moe_intermediate_size": 128}
    peers.tiny(model_type, torch.float32, num_experts=2, num_experts_per_tok=1, **sizes).save_pretrained(out / "source")
    is_refused = model_type == "qwen3_moe" and options != "int4"
    with pytest.raises(SystemExit) if is_refused else contextlib.nullcontext():
        run("convert", out / "source", out / "small", "--to", *options.split())
    if not is_refused:
        fk.convert(out / "small", out / "back", "float32")
        model = peers.loaded(out / "small")
        model(torch.tensor([[1, 2]]))
        for name, x in peers.loaded(out / "back").named_parameters():
            assert model.get_parameter(name).dtype == torch.float32 and distance(model.get_parameter(name), x) < 1e-6


@pytest.mark.parametrize(
    "model_type", ["llama", "gemma3", "qwen2_5_vl", "mixtral", "whisper", "falcon", "vit", "llama4_text"]
)
def test_the_lists_of_model_types_are_current(model_type):
    listed = {name for name in survey_models.MEANINGS if model_type in getattr(model_types, name)}
    assert survey_models.verdict(model_type) == listed


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp on PATH")
def test_llama_cpp_runs_a_converted_gguf(out):
    def llama(program, *arguments):
        done = subprocess.run([f"llama-{program}", *map(str, arguments)], capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    def perplexity(model):
        said = llama("perplexity", "-m", model, "-f", out / "text", "-c", 256, "--chunks", 2)
        return float(re.search(r"PPL = ([\d.]+)", said)[1])

    out.mkdir()
    (out / "text").write_text(TEXT)
    source, ours, theirs = out / "f16.gguf", out / "ours.gguf", out / "theirs.gguf"
    peers.save_gguf(peers.hub(SMOL), source)
    original = perplexity(source)
    for to, most in {"bfloat16": 1.01, "q8_0": 1.02, "q6_k": 1.03, "q4_k": 1.1, "q4_0": 1.5}.items():
        run("convert", source, ours, "--to", to, "--force")
        assert perplexity(ours) < most * original, to
    llama("quantize", source, theirs, "q4_0")
    with fk.open_checkpoint(ours) as first, fk.open_checkpoint(theirs) as second:
        assert all((real(first[name]) == real(second[name])).all() for name in second)
