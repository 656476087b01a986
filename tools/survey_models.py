"""Find the model types that transformers loads correctly after `fastk convert`, and print `model_types.py`.

    python -m tools.survey_models > model_types.py && mv model_types.py src/fastk/checkpoints

Each type is shrunk, saved, converted and loaded again, and every parameter must come back near its value.
"""

import contextlib
import sys
import tempfile
import textwrap
import zlib
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

import fastk as fk
from fastk.checkpoints import layers, model_types

TASKS = "MASKED_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"
#: Models without such a head.
OTHERS = "clip", "siglip", "siglip2", "vit", "deit", "beit", "dinov2", "wav2vec2", "hubert", "wavlm"
CLASSES = {name: modeling_auto.MODEL_MAPPING_NAMES[name] for name in OTHERS} | {
    name: cls for task in TASKS for name, cls in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
}
del CLASSES["phi4_multimodal"]  # Shrunk, it does not finish.
#: The most that each of these settings may be.
SMALL = {
    128: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size intermediate_size d_ff ffn_dim n_inner "
    "hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size out_hidden_size "
    "shared_intermediate_size intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size word_embed_proj_dim "
    "dense_intermediate_size mlp_dim projection_dim text_hidden_size",
    64: "kv_lora_rank q_lora_rank",
    32: "head_dim d_kv hidden_size_per_layer_input",
    4: "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads attention_heads "
    "decoder_attention_heads num_experts n_routed_experts num_local_experts moe_num_experts linear_num_value_heads "
    "linear_num_key_heads num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers depth",
    2: "num_experts_per_tok moe_k",
    1: "n_group topk_group first_k_dense_replace",
    512: "vocab_size vocab_size_per_layer_input encoder_vocab_size decoder_vocab_size",
    0: "pad_token_id num_kv_shared_layers",
}
#: What shrinking alone does not get right.
SETTINGS = {
    "nemotron": {"num_key_value_heads": 4},
    "ministral": {"head_dim": 32},
    "hunyuan_v1_dense": {"head_dim": 32},
    "esm": {"vocab_size": 64, "pad_token_id": 0},
    "dinov2": {"num_hidden_layers": 2},
    "beit": {"num_hidden_layers": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_moe": {"head_dim": 32},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "gemma4_text": {"num_hidden_layers": 2},
    "gemma4": {"text_config": {"num_hidden_layers": 2}},
    "gemma4_unified_text": {"num_hidden_layers": 2},
    "gemma4_unified": {"text_config": {"num_hidden_layers": 2}},
    **{name: {"hidden_size": 128, "mamba_n_heads": 8} for name in ("bamba", "granitemoehybrid")},
    "mamba2": {"hidden_size": 64, "num_heads": 4, "head_dim": 32, "n_groups": 1},
}
MOST_PARAMETERS = 30e6
MEANINGS = {
    "LOADED": "Each parameter came back after quantizing.",
    "DECODED_ON_LOAD": "Those of them whose initializers fail on packed weights, or whose layers get other names.",
}


def shrink(config):
    depth = getattr(config, "num_hidden_layers", None)
    for most, names in SMALL.items():
        for name in (config.attribute_map.get(name, name) for name in names.split()):
            if type(vars(config).get(name)) is int:
                setattr(config, name, min(vars(config)[name], most))
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif isinstance(value, list) and len(value) == depth and isinstance(value[0], str | int | float):
            kinds = list(dict.fromkeys(value))
            setattr(config, name, (kinds * depth)[: config.num_hidden_layers])  # One setting for each layer.
    return config


def small_model(model_type):
    cls = getattr(transformers, CLASSES[model_type])
    config = shrink(transformers.AutoConfig.for_model(model_type, **SETTINGS.get(model_type, {})))
    with torch.device("meta"):
        if cls(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays too large")
    torch.manual_seed(0)
    return cls(config).bfloat16()


def check_loads(original, folder, skip):
    """Raises unless the converted model has all of the original's parameters."""
    with tempfile.TemporaryDirectory() as out:
        fk.convert(folder, out, "int8", skip=skip, unchecked=True)
        model, report = type(original).from_pretrained(out, output_loading_info=True)
        assert not report["missing_keys"] and not report["mismatched_keys"], report
        if hasattr(model, "ct_decompress_hook"):  # As the first forward pass would.
            model.hf_quantizer.compressor.decompress_model(model)
        for name, expected in original.named_parameters():
            actual, expected = model.get_parameter(name).float(), expected.float()
            assert torch.equal(actual, expected) or (actual - expected).norm() < 0.2 * expected.norm(), name


def verdict(model_type):
    """The names of the lists in `model_types.py` that the type belongs to."""
    with tempfile.TemporaryDirectory() as folder:

        def loads(skip, *, decoded):
            try:
                with mock.patch.object(model_types, "DECODED_ON_LOAD", [model_type] * decoded):
                    check_loads(original, folder, skip)
            except Exception as error:
                print(model_type, f"{decoded=}", repr(error)[:150], file=sys.stderr)
                return False
            return True

        small_model(model_type).save_pretrained(folder)
        original = getattr(transformers, CLASSES[model_type]).from_pretrained(folder)
        with fk.open_checkpoint(folder) as source:
            linear = [name for name, each in source.weights.items() if not layers.role(name, each.shape)]
        some = [name for name in linear if ".experts." not in name and zlib.crc32(name.encode()) % 3 == 0]
        # No width stands in the way of int8, and it is packed. Any type is decoded on load in some of its float types.
        if not loads(some, decoded=True):
            return set()
        return {"LOADED"} if loads(some, decoded=False) and loads((), decoded=False) else set(MEANINGS)


def main():
    verdicts = {}
    for model_type in sys.argv[1:] or sorted(CLASSES):
        try:
            with contextlib.redirect_stdout(sys.stderr):
                verdicts[model_type] = verdict(model_type)
        except Exception as error:
            print(model_type, "was not tried:", repr(error)[:150], file=sys.stderr)
    version = transformers.__version__
    print(f'"""Model types of transformers {version}, as tools/survey_models.py found them. It writes this file."""\n')
    for name, meaning in MEANINGS.items():
        listed = " ".join(each for each, lists in verdicts.items() if name in lists)
        lines = textwrap.fill(listed, 120, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
        print(f'#: {meaning}\n{name} = frozenset(\n    """\n{lines}\n    """.split()  # noqa: SIM905\n)')


if __name__ == "__main__":
    main()
