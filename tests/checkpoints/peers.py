"""Models and checkpoints as transformers and compressed-tensors make them."""

import json
from pathlib import Path

import gguf
import huggingface_hub
import torch
import transformers
from safetensors.torch import load_file

TINY = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def tiny(model_type="llama", dtype=torch.bfloat16, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TINY | config)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def loaded(folder, auto=transformers.AutoModelForCausalLM, **options):
    """The model, which must have found each of its weights."""
    model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.eval()


def hub(name):
    """A model's folder in the Hub's cache."""
    patterns = ["*.json", "*.txt", "*.model", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))


def save_gguf(folder, path):
    """A Llama with a byte-level tokenizer as llama.cpp has it, in float16."""
    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config.get("rope_theta", 10000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    vocabulary, added = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_token_types([int(kinds[id in added]) for id in range(len(vocabulary))])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        tensor = tensor.half() if tensor.ndim > 1 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
