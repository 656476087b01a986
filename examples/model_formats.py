"""A language model's perplexity with its weights, and its activations too, in other formats. Needs transformers."""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import fastk as fk

#: Sixths of an octave, up to about 1000.
STEPS, UNIT = 6, 67


def log8_to_float(bits):
    size = 2.0 ** (((bits & 127) - UNIT) / STEPS) if bits & 127 else 0.0
    return -size if bits & 128 else size


def log8_from_float(x):
    step = min(max(STEPS * math.log2(abs(x)) + UNIT, 0), 127) if abs(x) > 0 else 0
    return round(step) | (128 if x < 0 else 0)


def linear_layers(model):
    """Those of the blocks, each with its weights as (outputs, inputs), so that blocks lie along the sums."""
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            yield layer, layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def perplexity(model, tokens):
    return math.exp(model(tokens, labels=tokens).loss)


@torch.no_grad()
def perplexities(model, tokens, format):
    """With the weights in `format`, and then with each layer's input in it too."""
    model = copy.deepcopy(model)
    for _, weights in linear_layers(model):
        weights.copy_(fk.fake_quantize(weights, format))
    first = perplexity(model, tokens)
    for layer, _ in linear_layers(model):
        layer.register_forward_pre_hook(lambda _, inputs: fk.fake_quantize(inputs[0], format))
    return first, perplexity(model, tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: a page of Python's manual)")
    parser.add_argument("--tokens", type=int, default=512, help="how many to take (default: %(default)s)")
    arguments = parser.parse_args()

    text = arguments.text.read_text("utf-8-sig") if arguments.text else " ".join(topics["execmodel"].split())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=arguments.tokens).input_ids
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()

    print(f"{'':12}{'weights':>10}{'and activations':>18}")
    for format in "float32", fk.posit(8), "mxfp4", fk.register_format("log8", 8, log8_to_float, log8_from_float):
        print("{!s:12}{:10.1f}{:18.1f}".format(format, *perplexities(model, tokens, format)))
