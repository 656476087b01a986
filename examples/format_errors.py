"""Plots the error of several number formats on the weights of a model."""

import argparse

import ml_dtypes
import numpy as np
from custom_formats import register_logarithmic
from matplotlib.figure import Figure

import fastk as fk


def default_weights():
    """ResNet-18 from timm (Wightman et al., Apache-2.0)."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="?", help="a safetensors file (default: download timm/resnet18.a1_in1k)")
    parser.add_argument("-o", "--output", default="format_errors.png")
    options = parser.parse_args()
    try:
        tensors = fk.load(options.weights or default_weights())
    except (OSError, fk.ValidationError) as error:
        parser.exit(1, f"{error}\n")
    layers = [fk.cast(each, np.float32) for each in tensors.values() if each.ndim > 1 and np.any(each)]
    if not layers:
        parser.exit(1, "the file has no matrices or kernels\n")

    formats = (
        ml_dtypes.bfloat16,
        fk.posit(16),
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
        fk.posit(8),
        register_logarithmic(),
    )
    rounders = {getattr(each, "__name__", str(each)): lambda x, each=each: fk.cast(x, each) for each in formats}
    rounders["int8 per channel"] = lambda x: fk.quantize(x, fk.calibrate(x, np.int8, axis=0, symmetric=True), np.int8)

    figure = Figure((9, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, rounded in rounders.items():
        errors = [np.linalg.norm(fk.cast(rounded(x), np.float32) - x) / np.linalg.norm(x) for x in layers]
        axes.plot(errors, ".-", label=name)
        print(f"{name:18} median relative error {np.median(errors):.5f}")
    axes.set(xlabel="weight tensor", ylabel="relative RMS error", yscale="log")
    figure.legend(loc="outside right upper")
    figure.savefig(options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
