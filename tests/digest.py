"""`python -m tests.digest` prints a hash of the result of every call in the catalogue, on fixed inputs."""

import hashlib
import json

import numpy as np

from tests.catalogue import CALLS, codes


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
    return found


if __name__ == "__main__":
    print(json.dumps(digests()))
