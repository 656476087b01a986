"""No kernel ships untimed."""

import subprocess
import sys
from pathlib import Path

from bench.workloads import REPRESENTATIVE, WORKLOADS
from fastk.kernels.function_kernel import KERNELS


def test_every_kernel_has_a_workload():
    assert set(KERNELS) - {workload.kernel for workload in WORKLOADS.values()} == set()


def test_representative_workloads_exist():
    assert set(REPRESENTATIVE) <= set(WORKLOADS)


def test_listing_the_cases_imports_no_peer():
    peers = {"torch", "cv2", "onnxruntime", "ai_edge_litert", "numexpr", "softposit", "jax", "numkong"}
    code = f"import sys, bench.cases; list(bench.cases.plan(0)); assert not {peers} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent.parent, check=True)
