"""Generates text with a small Llama model in GGUF, such as SmolLM2-135M in q4_0, using only fastk's arithmetic.

Every step has a written definition, so the logits have the same bits on every CPU and with any number of threads.
"""

import argparse
import hashlib
import itertools
import re
import time

import numpy as np

import fastk as fk

#: The tokens spell each byte as a visible character.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(256 + at) for at, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
BYTES = {letter: byte for byte, letter in LETTERS.items()}


def encode(text, tokens, merges):
    """Byte pair encoding: within each word, join the neighbours that were learned first."""
    ranks, numbers = ({each: at for at, each in enumerate(known)} for known in (merges, tokens))
    for word in re.findall(r"'(?:s|t|re|ve|m|ll|d)| ?[^\W\d_]+|\d| ?[^\s\w]+|_+|\s+(?!\S)|\s+", text):
        parts = [LETTERS[byte] for byte in word.encode()]
        while found := [(ranks[p], at) for at, p in enumerate(map(" ".join, itertools.pairwise(parts))) if p in ranks]:
            _, at = min(found)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        yield from map(numbers.__getitem__, parts)


@fk.fuse
def rotated(pairs, cos, sin):
    x, y = pairs[..., 0], pairs[..., 1]
    return fk.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)


@fk.fuse
def gated(gate, up):
    return gate * fk.sigmoid(gate) * up


class Llama:
    def __init__(self, model, length):
        def setting(name):
            return model.metadata[f"llama.{name}"]

        self.weights, self.eps = dict(model), setting("attention.layer_norm_rms_epsilon")
        self.layers = [
            {name.split(".")[2]: each for name, each in self.weights.items() if name.startswith(f"blk.{layer}.")}
            for layer in range(setting("block_count"))
        ]
        heads, self.groups = setting("attention.head_count"), setting("attention.head_count_kv")
        self.width = setting("embedding_length") // heads
        exponents = np.arange(0, self.width, 2, dtype=np.float32) / np.float32(-self.width)
        angles = np.arange(length, dtype=np.float32)[:, None] * fk.pow(setting("rope.freq_base"), exponents)
        self.cos, self.sin = fk.cos(angles), fk.sin(angles)
        self.keys = np.empty((len(self.layers), self.groups, 1, length, self.width), np.float32)
        self.values = np.empty_like(self.keys.swapaxes(-1, -2), order="C")

    def normalized(self, x, weight):
        return fk.quantize(fk.rms_norm(x, weight, eps=self.eps), "q8_0")

    def logits(self, token, position):
        """Those of the next token. Each position must come once, in order."""
        x, seen = np.asarray(self.weights["token_embd.weight"][token], np.float32), slice(position + 1)
        pairs, turn = (self.groups, -1, self.width // 2, 2), (self.cos[position], self.sin[position])
        for layer, keys, values in zip(self.layers, self.keys, self.values, strict=True):
            codes = self.normalized(x, layer["attn_norm"])
            query = rotated(fk.dot(layer["attn_q"], codes).reshape(pairs), *turn)
            keys[:, 0, position] = rotated(fk.dot(layer["attn_k"], codes).reshape(pairs), *turn).reshape(
                self.groups, -1
            )
            values[:, 0, :, position] = fk.dot(layer["attn_v"], codes).reshape(self.groups, -1)
            scores = fk.dot(keys[:, :, seen], query.reshape(self.groups, -1, 1, self.width))
            shares = fk.softmax(scores * np.float32(self.width**-0.5))
            attended = fk.dot(values[..., seen], shares[:, :, None])
            x = x + fk.dot(layer["attn_output"], fk.quantize(attended.ravel(), "q8_0"))
            codes = self.normalized(x, layer["ffn_norm"])
            hidden = gated(fk.dot(layer["ffn_gate"], codes), fk.dot(layer["ffn_up"], codes))
            x = x + fk.dot(layer["ffn_down"], fk.quantize(hidden, "q8_0"))
        head = self.weights.get("output.weight", self.weights["token_embd.weight"])
        return fk.dot(head, self.normalized(x, self.weights["output_norm.weight"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file of the architecture llama, with a tokenizer like GPT-2's")
    parser.add_argument("prompt", nargs="?", default="The three primary colours are")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--threads", type=int, default=fk.get_num_threads())
    options = parser.parse_args()
    fk.set_num_threads(options.threads)
    model = fk.open_checkpoint(options.model)
    if (model.metadata.get("general.architecture"), model.metadata.get("tokenizer.ggml.model")) != ("llama", "gpt2"):
        parser.error("the model is not a llama with a tokenizer like GPT-2's")
    words = model.metadata["tokenizer.ggml.tokens"]
    tokens = list(encode(options.prompt or "\n", words, model.metadata["tokenizer.ggml.merges"]))
    llama, digest, seconds = Llama(model, len(tokens) + options.tokens), hashlib.sha256(), []
    for position in range(len(tokens) + options.tokens - 1):
        start = time.perf_counter()
        logits = llama.logits(tokens[position], position)
        tokens += [int(fk.argmax(logits))] * (position + 1 == len(tokens))
        seconds.append(time.perf_counter() - start)
        digest.update(logits)
    print(bytes(BYTES.get(letter, 63) for token in tokens for letter in words[token]).decode(errors="replace"))
    print(f"\n{1 / np.median(seconds):.0f} tokens a second. The logits' digest is {digest.hexdigest()[:16]}.")


if __name__ == "__main__":
    main()
