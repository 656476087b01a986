"""Plots the size of a language model against its KL divergence from the original, for fastk and for its peers.

    python examples/model_quality.py model-f16.gguf FOLDER

A GGUF file needs llama.cpp's programs on PATH, and is compared with llama-quantize. A Hugging Face folder needs
transformers and compressed-tensors, and is compared with the latter's rounding to nearest.
"""

import argparse
import pydoc_data.topics
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import fastk as fk

PRESETS = "q8_0", "q5_k_m", "q4_k_m", "q4_0", "iq4_nl", "iq4_xs", "q3_k_m", "q2_k"
#: fastk's targets for a folder, and compressed-tensors' names for them.
FOLDER_TARGETS = {
    "int8": "W8A8",
    "fp8": "FP8_DYNAMIC",
    "int4": "W4A16",
    "int4 --zero-points": "W4A16_ASYM",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
}
#: The text is cut into pieces of so many tokens. As in llama-perplexity, only the second half of each is scored.
CONTEXT = 512


class Result(NamedTuple):
    megabytes: float
    divergence: float


class GGUFStudy:
    peer = "llama-quantize"

    def __init__(self, model, place, options):
        self.model, self.out, self.imatrix = model, place / "out.gguf", place / "imatrix.gguf"
        self.method, self.logits = options.method, place / "logits"
        for name in "text", "calibration":
            (place / name).write_text(getattr(options, name))
        sizes = "-c", CONTEXT, "-b", CONTEXT, "--chunks"
        llama("imatrix", "-m", model, "-f", place / "calibration", "-o", self.imatrix, *sizes, 2 * options.pieces)
        llama("perplexity", "-m", model, "-f", place / "text", "--save-all-logits", self.logits, *sizes, options.pieces)
        self.targets = [f"{preset}{option}" for option in ("", " --imatrix") for preset in PRESETS]

    def ours(self, target):
        preset, has_imatrix = target.split()[0], "--imatrix" in target
        imatrix = self.imatrix if has_imatrix else None
        fk.convert(self.model, self.out, preset, imatrix=imatrix, method=self.method)
        return self._measured()

    def theirs(self, target):
        preset, *options = target.split()
        llama("quantize", *options, *[self.imatrix] * len(options), self.model, self.out, preset)
        return self._measured()

    def _measured(self):
        sizes = "-c", CONTEXT, "-b", CONTEXT
        said = llama("perplexity", "-m", self.out, "--kl-divergence", "--kl-divergence-base", self.logits, *sizes)
        result = Result(self.out.stat().st_size / 1e6, float(re.search(r"Mean +KLD: +(\S+)", said)[1]))
        self.out.unlink()
        return result


def llama(program, *arguments):
    done = subprocess.run([f"llama-{program}", *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"llama-{program} failed:\n{done.stderr[-1000:]}")
    return done.stdout + done.stderr


class FolderStudy:
    peer, targets = "compressed-tensors", list(FOLDER_TARGETS)

    def __init__(self, model, place, options):
        import transformers

        self.model, self.out, self.method = model, place / "out", options.method
        self.load = transformers.AutoModelForCausalLM.from_pretrained
        tokens = transformers.AutoTokenizer.from_pretrained(model)(options.text, return_tensors="pt").input_ids[0]
        self.pieces = tokens.split(CONTEXT)[: min(options.pieces, len(tokens) // CONTEXT)]
        original = self.load(model)
        self.widths = {layer.in_features for layer in original.modules() if hasattr(layer, "in_features")}
        self.expected = list(self._predictions(original))

    def ours(self, target):
        name, *options = target.split()
        fk.convert(self.model, self.out, name, zero_points=bool(options), method=self.method)
        return self._measured()

    def theirs(self, target):
        from compressed_tensors.quantization import preset_name_to_scheme

        weights = preset_name_to_scheme(FOLDER_TARGETS[target], []).weights
        if weights.group_size == 128:  # It has one block for the whole model, which must divide every width.
            block = next(size for size in (128, 64, 32) if not any(width % size for width in self.widths))
            weights = weights.model_copy(update={"group_size": block})
        save_compressed(self.load(self.model), self.out, weights)
        return self._measured()

    def _measured(self):
        model = self.load(self.out)
        model(self.pieces[0][None, :1])  # The first pass decodes the weights.
        pairs = zip(self.expected, self._predictions(model), strict=True)
        divergence = sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / len(self.pieces)
        size = sum(file.stat().st_size for file in self.out.glob("*.safetensors"))
        shutil.rmtree(self.out)
        return Result(size / 1e6, divergence)

    def _predictions(self, model):
        import torch

        torch.nn.Module.float(model)  # A CPU is slow in bfloat16, and transformers' own method refuses.
        with torch.no_grad():
            return [model(each[None], logits_to_keep=CONTEXT // 2).logits[0].log_softmax(-1) for each in self.pieces]


def compress(model, weights, ignore=("lm_head",), format=None):
    """Round to nearest with compressed-tensors' own scales. `weights` is a preset's name or `QuantizationArgs`."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    if isinstance(weights, str):
        weights = ct.preset_name_to_scheme(weights, []).weights
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=weights, format=format)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore)))
    for module in model.requires_grad_(False).modules():
        if hasattr(module, "weight_scale"):
            blocks, whole = _blocks(module.weight, weights), None
            if hasattr(module, "weight_global_scale"):
                whole = module.weight_global_scale.copy_(generate_gparam(blocks.min(), blocks.max()))
            scale, zero_point = calculate_qparams(blocks.amin(-1), blocks.amax(-1), weights, whole)
            module.weight_scale.copy_(scale)
            module.weight_zero_point.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def _blocks(weight, arguments):
    """The weight with the values that share a scale along the last axis."""
    from torch.nn.functional import pad

    if arguments.strategy == "tensor":
        return weight.reshape(1, -1)
    height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    weight = pad(weight, (0, -weight.shape[1] % width, 0, -weight.shape[0] % height))
    return weight.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2).flatten(2)


def save_compressed(model, folder, weights, **options):
    compressor = compress(model, weights, **options)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure((10, 6), layout="constrained")
    axes = figure.subplots()
    for color, family in enumerate(("GGUF", "GGUF with --imatrix", "folder")):
        chosen = [row for row in rows if family == _family(row[0])]
        if chosen:
            targets, ours, theirs = zip(*chosen, strict=True)
            axes.plot(*zip(*ours, strict=True), "o", color=f"C{color}", label=f"fastk, {family}")
            axes.plot(*zip(*theirs, strict=True), "x", color=f"C{color}", label=f"its peer, {family}")
            for target, point in zip(targets, ours, strict=True):
                has_right_neighbour = any(
                    1 < other.megabytes / point.megabytes < 1.05
                    and abs(other.divergence - point.divergence) < 0.12 * point.divergence
                    for _, other, _ in rows
                )
                side = {"xytext": (-7, -3), "ha": "right"} if has_right_neighbour else {"xytext": (7, -3)}
                name = target.removesuffix(" --imatrix")
                axes.annotate(name, point, textcoords="offset points", color=f"C{color}", fontsize=8, **side)
    axes.set(xlabel="size, MB", ylabel="KL divergence from the original", yscale="log", xmargin=0.1)
    axes.legend()
    axes.grid(alpha=0.3, which="both")
    figure.savefig(path)


def _family(target):
    return "folder" if target in FOLDER_TARGETS else "GGUF with --imatrix" if "--imatrix" in target else "GGUF"


def main():
    def text(path):
        return Path(path).read_text()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="the same model as a GGUF file in floats, as a folder, or both")
    add("--text", type=text, help="a file to measure on (default: Python's manual)")
    add("--calibration", type=text, help="another, for the importance matrix")
    add("--pieces", type=int, default=4, help=f"how many pieces of {CONTEXT} tokens to measure on")
    add("--only", default="", metavar="REGEX", help="measure only the targets that match")
    add("--method", choices=("minmax", "mse"), help="instead of fastk's default")
    add("-o", "--output", default="model_quality.png")
    options = parser.parse_args()
    # Plain English that every Python has. The two halves share no topic.
    topics = [" ".join(each.split()) for each in dict.fromkeys(pydoc_data.topics.topics.values()) if len(each) < 6000]
    options.text = options.text or "\n".join(topics[0::2])
    options.calibration = options.calibration or "\n".join(topics[1::2])

    rows = []
    print("| Target | MB | KL divergence | Peer | Its MB | Its divergence |\n|---|---|---|---|---|---|")
    for model in options.models:
        with tempfile.TemporaryDirectory() as place:
            study = (FolderStudy if model.is_dir() else GGUFStudy)(model, Path(place), options)
            for target in filter(re.compile(options.only).search, study.targets):
                ours, theirs = study.ours(target), study.theirs(target)
                rows.append((target, ours, theirs))
                cells = [f"{each.megabytes:.1f} | {each.divergence:.4f}" for each in (ours, theirs)]
                print(f"| `{target}` | {cells[0]} | {study.peer} | {cells[1]} |", flush=True)
    plot(rows, options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
