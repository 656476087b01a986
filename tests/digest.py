"""`python -m tests.digest` prints a hash of the result of every call in the catalogue, on fixed inputs."""

import hashlib
import json

import numpy as np

import fastk as fk
from tests.catalogue import CALLS, codes, drawn

#: A formula for each way of rounding one, and the type of its channels.
FORMULAS = [
    (lambda a, b, c: [(a + b) / 2, abs(a - c)], "uint8"),
    (
        lambda a, b, c: [
            0.299 * a + 0.587 * b + 0.114 * c,
            128 + 0.168736 * a - b / 3.14159,
            (a * c + b * (255 - c)) / 255,
        ],
        "uint8",
    ),
    (
        lambda a, b, c: [(a * b + c * a) >> 15, a * 0.7 + b * (1 - 0.7), a * 0.123456789 + b * 0.987654321, a // b % c],
        "int16",
    ),
]


def _bytes(array):
    """NaN payloads are the one thing that may differ."""
    if array.dtype.kind == "c":
        array = array.view(array.real.dtype)
    if "float" in array.dtype.name:
        with np.errstate(invalid="ignore"):
            array = np.where(np.isnan(array), np.nan, array.astype(np.float64))
    return array.tobytes()


def digests():
    found = {}
    for call in CALLS:
        tensors = call.tensors(np.random.default_rng(1), [(9, 331)] * len(call.sources))
        results = call.configured(tensors).run(*tensors)
        arrays = map(codes, results if isinstance(results, tuple) else [results])
        found[f"{len(found)} {call}"] = hashlib.sha256(b"".join(map(_bytes, arrays))).hexdigest()[:16]
    for formula, type in FORMULAS:
        fused = fk.fuse(lambda p, formula=formula: fk.stack(formula(p[..., 0], p[..., 1], p[..., 2])))
        result = fused(drawn(np.random.default_rng(1), type, (9, 331, 3)))
        found[f"{len(found)} formula"] = hashlib.sha256(result.tobytes()).hexdigest()[:16]
    return found


if __name__ == "__main__":
    print(json.dumps(digests()))
