"""Outputs of other libraries; README.md says where each came from."""

import json
from pathlib import Path

import numpy as np


def cases(name, *operations):
    """The file's cases of these operations, each with its arrays under their roles."""
    with np.load(Path(__file__).with_name(f"{name}.npz")) as file:
        found = [case for case in json.loads(str(file["cases"])) if case["op"] in operations]
        return [case | {role: file[key] for role, key in case["arrays"].items()} for case in found]
