"""Writes tests/recorded/arm64.npz. Run it as `tools/arm64_python.sh tools/record_arm64.py`."""

import itertools
import json
import platform

import numpy as np

from tests import runtimes, samples
from tests.reference.conventions import ARM64

#: Scales that make many ties, at which formulas differ.
SCALES = {"uint8": (0.05, 0.03, 0.1), "int8": (0.5, 0.25, 2)}


def cases(rng, convention, dtype):
    """Each operation, with its parameters and its arrays."""
    points = rng.integers(-40, 40, 3) + 128 * (dtype == "uint8")
    qa, qb, qo = parameters = list(zip(SCALES[dtype], points.tolist(), strict=True))
    a, b = samples.every_pair(dtype, dtype)
    for op in "mul", "add":
        yield op, parameters, {"out": runtimes.binary(convention, op, a, qa, b, qb, qo).result()}
    x = np.concatenate([samples.edges("float32"), samples.near_ties(rng, qa[0], 400, reach=100)])
    yield "quantize", [qa], {"x": x, "out": runtimes.quantize(convention, x, qa, dtype).result()}
    if (convention, dtype) != ("xnnpack_arm64", "uint8"):
        x, qx, weights, qw, bias, qo = layer = runtimes.random_layer(rng, dtype, 48, per_channel=True, ties=True)
        out = runtimes.fully_connected(convention, *layer).result()
        yield "layer", [qx, qw, qo], {"x": x, "weights": weights, "bias": bias, "out": out}


if __name__ == "__main__":
    assert platform.machine() == "aarch64"
    rng, listed, stored = np.random.default_rng(0), [], {}
    for convention, dtype in itertools.product(ARM64, SCALES):
        for op, parameters, arrays in cases(rng, convention, dtype):
            case = {"id": f"{convention}-{op}-{dtype}", "op": op, "convention": convention, "dtype": dtype}
            keys = {role: f"{case['id']}-{role}" for role in arrays}
            listed.append(case | {"parameters": parameters, "arrays": keys})
            stored |= {keys[role]: array for role, array in arrays.items()}
    np.savez_compressed("tests/recorded/arm64.npz", cases=json.dumps(listed), **stored)
