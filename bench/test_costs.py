"""Start-up, compilation, memory and scaling, each measured in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

UNITS = {"ms": 1e-3, "us": 1e-6, "MiB": 2**20, "x": 1}
COSTS = {
    "import_over_numpy": ("`import fastk` beyond `import numpy`", "at most", 50, "ms"),
    "two_formulas": ("A script that takes one picture through two formulas / the same in OpenCV", "at most", 1.5, "x"),
    "dozen_calls": ("A script with a dozen kinds of call / that OpenCV script", "at most", 3, "x"),
    "two_formulas_uncached": ("The first script without the code cache / OpenCV's", "at most", 7, "x"),
    "busy_threads_over_one": ("Default threads / one thread, beside busy processes", "at most", 1.5, "x"),
    "new_specialization": ("Configuring a new specialization", "at most", 30, "ms"),
    "known_specialization": ("Configuring a known specialization: just as before", "at most", 100, "us"),
    "new_shape": ("Configuring a known specialization: a new shape", "at most", 100, "us"),
    "new_scale": ("Configuring a known specialization: new quantization", "at most", 100, "us"),
    "ten_fused_operations": ("Compiling a fused chain of ten operations", "at most", 100, "ms"),
    "run_over_numpy": ("`np.multiply(out=)` / `kernel.run`, 1K floats", "at least", 2, "x"),
    "torch_operand": ("A torch tensor instead of an array, per operand", "at most", 2, "us"),
    "memory_beyond_operands": ("Memory beyond the operands, a thread, 16M floats, worst layout", "at most", 1, "MiB"),
    "two_threads_over_one": ("One thread / two threads, float32 tanh of 1M", "at least", 1.8, "x"),
    "element_time_at_160m_over_16m": ("Time per element at 160M / at 16M floats, one thread", "at most", 1.1, "x"),
}


@pytest.mark.parametrize("probe", COSTS)
def test_cost(probe, results):
    if probe == "memory_beyond_operands" and sys.platform != "linux":
        pytest.skip("reads /proc")
    command = [sys.executable, "-m", "bench.probes", probe]
    output = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)
    description, relation, target, unit = COSTS[probe]
    value = float(output) / UNITS[unit]
    results["costs"][description] = {"value": value, "relation": relation, "target": target, "unit": unit}
