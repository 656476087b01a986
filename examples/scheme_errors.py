"""Plots each scheme's error on the weights of a model against its bits for each weight."""

import argparse

import numpy as np
from matplotlib.figure import Figure

import fastk as fk

FAMILIES = {
    "integers": ["int8", "int4"],
    "scaled floats": ["fp8", "fp8_block", "nvfp4", "nf4"],
    "MX": ["mxint8", "mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4"],
    "GGUF": ["q8_0", "q6_k", "q4_k", "q4_0", "iq4_nl", "iq4_xs"],
}
#: Where a name goes, in points, if the usual place is taken.
LABELS = {
    "fp8": (-24, -5),
    "fp8_block": (-34, 9),
    "q4_0": (7, 1),
    "nf4": (7, -8),
    "nvfp4": (-36, 0),
    "int4": (-25, -3),
    "iq4_xs": (-38, 0),
}


@fk.fuse
def squared_error(x, t):
    return fk.sum((t - x) * (t - x))


def default_weights():
    """SmolLM2-135M-Instruct from Hugging Face (Ben Allal et al., Apache-2.0)."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")


def measured(layers, scheme, method):
    """The bits for each weight, and the mean of the layers' signal-to-noise ratios in dB."""
    size, ratios = 0, []
    for x in layers:
        t = fk.quantize(x, scheme, method=method)
        size += t.nbytes
        ratios.append(fk.dot(x.ravel(), x.ravel()) / squared_error(x, t))
    return 8 * size / sum(x.size for x in layers), float(np.mean(10 * np.log10(ratios)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="?", help="a safetensors file (default: download SmolLM2-135M-Instruct)")
    parser.add_argument("-o", "--output", default="scheme_errors.png")
    options = parser.parse_args()
    try:
        tensors = fk.load(options.weights or default_weights())
    except (OSError, fk.ValidationError) as error:
        parser.exit(1, f"{error}\n")
    # Every scheme gets the same layers, so their rows must suit GGUF's longest blocks.
    layers = [
        x for x in tensors.values() if type(x) is np.ndarray and x.ndim == 2 and x.shape[1] % 256 == 0 and x.any()
    ]
    if not layers:
        parser.exit(1, "the file has no matrices whose rows are a multiple of 256 long\n")

    figure = Figure((9, 5.5), layout="constrained")
    axes = figure.subplots()
    print('| Scheme | Bits | dB | dB with `"mse"` |\n|---|---|---|---|')
    for color, (family, names) in enumerate(FAMILIES.items()):
        for name in names:
            (bits, plain), (_, searched) = (measured(layers, name, method) for method in ("minmax", "mse"))
            print(f"| `{name}` | {bits:.2f} | {plain:.2f} | {searched:.2f} |")
            axes.plot([bits] * 2, [plain, searched], "-_", color=f"C{color}")
            axes.plot(bits, plain, "o", color=f"C{color}", label=family if name == names[0] else None)
            axes.annotate(name, (bits, plain), LABELS.get(name, (7, -3)), textcoords="offset points", color=f"C{color}")
    axes.set(xlabel="bits for each weight", ylabel="signal to noise, dB", xmargin=0.1)
    axes.legend(title='A bar above a dot: method="mse"')
    axes.grid(alpha=0.3)
    figure.savefig(options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
