"""The examples run, and the package installs and works outside the checkout."""

import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import fastk as fk
from tests.checkpoints.models import llama, save_folder
from tests.processes import ROOT, finish, python, start


@pytest.mark.full
def test_camera(tmp_path):
    assert "450 x 300 pixels" in python("examples/camera.py", "-o", tmp_path / "camera.png")


def test_int8_tail():
    assert "LiteRT's first outputs" in python("examples/int8_tail.py")


@pytest.mark.full
def test_custom_formats(tmp_path):
    assert "log8: [-1.54" in python("examples/custom_formats.py")
    fk.save(tmp_path / "weights", {"w": np.linspace(-1, 1, 64).reshape(8, 8)})
    assert "posit8_es2" in python("examples/format_errors.py", tmp_path / "weights", "-o", tmp_path / "errors.png")


@pytest.mark.full
def test_scheme_errors(tmp_path, rng):
    fk.save(tmp_path / "weights", {"w": rng.standard_normal((8, 256), np.float32)})
    assert "| `q4_k` | 4.50 |" in python("examples/scheme_errors.py", tmp_path / "weights", "-o", tmp_path / "a.png")


@pytest.mark.full
def test_model_quality(tmp_path):
    pytest.importorskip("compressed_tensors")
    from tests.checkpoints import peers

    models = [peers.hub("HuggingFaceTB/SmolLM2-135M-Instruct")]
    if shutil.which("llama-perplexity"):
        models.append(tmp_path / "f16.gguf")
        peers.save_gguf(*models)
    options = "--pieces", 1, "--only", "zero-points|iq4_nl --imatrix", "-o", tmp_path / "a.png"
    printed = finish(start("examples/model_quality.py", *models, *options), timeout=600)
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| `")]
    assert len(rows) == len(models)
    for _, size, divergence, _, their_size, theirs in rows:  # 256 tokens leave some noise.
        assert float(size) <= 1.01 * float(their_size) and 0 < float(divergence) < 1.15 * float(theirs.strip(" |"))


@pytest.mark.full
def test_search():
    rows = [line.split(" | ") for line in python("examples/search.py", "--count", 20_000).splitlines()[2:]]
    assert all(float(row[2]) >= least for row, least in zip(rows, (1, 0.95, 0.85, 0.5), strict=True))


@pytest.mark.full
def test_generated_text_has_the_same_logits_everywhere(tmp_path):
    pytest.importorskip("transformers")
    from tests.checkpoints import peers

    peers.save_gguf(peers.hub("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "f16.gguf")
    fk.convert(tmp_path / "f16.gguf", tmp_path / "q4.gguf", to="q4_0")
    command = "examples/generate.py", tmp_path / "q4.gguf", "--tokens", 3, "--threads"
    plainest = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    usual, plain = finish(start(*command, 2), 300), finish(start(*command, 1, **plainest), 300)
    assert "are red" in usual and usual.split()[-1] == plain.split()[-1]


@pytest.mark.full
def test_blend(tmp_path):
    assert "same bits" in python("examples/blend.py", "-o", tmp_path / "a.png")
    assert "512 x 512" in python("examples/blend.py", *[tmp_path / "a.png"] * 2, "-o", tmp_path / "b.jpg")


@pytest.mark.full
def test_mul4():
    assert "my_ops.mul4.default" in python("examples/mul4.py")


def test_a_missing_extra_is_named():
    code = "import sys, pytest, fastk; sys.modules['torch'] = None"
    code += "; print(pytest.raises(ImportError, fastk.to_torch, [1]).value)"
    assert "fastk-kernels[torch]" in python("-c", code)


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "sdist", "git", "oldest"])
def test_installation(rng, tmp_path, source):
    def run(*command):
        return subprocess.run(
            list(map(str, command)), cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    location = f"git+file://localhost{ROOT}"  # Beside extras, older pips want a host.
    if source != "git":
        run(sys.executable, "-m", "build", "--sdist" if source == "sdist" else "--wheel", "-o", "dist", ROOT)
        location = next((tmp_path / "dist").iterdir()).as_uri()
    whole_jobs = source in ("wheel", "git")
    requirements = [f"fastk-kernels{'[files,demo]' * whole_jobs} @ {location}"]
    if source == "oldest":
        declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        requirements += [re.sub(">=", "==", each) for each in declared] + ["pytest", "hypothesis"]
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "-q", *requirements)
    job = "import numpy, fastk; a = numpy.full(10**7, 200, 'uint8')"
    job += "; print(fastk.max(fastk.mul(a, a, scale=1 / 255)), fastk.__file__)"
    assert run("venv/bin/python", "-c", job).startswith(f"157 {tmp_path}")
    assert "vector width" in run("venv/bin/python", "-m", "fastk", "info")
    if whole_jobs:
        assert "same bits" in run("venv/bin/python", ROOT / "examples/blend.py", "-o", "blend.png")
        run("venv/bin/fastk", "convert", save_folder(tmp_path / "model", llama(rng)), "small", "--to", "nvfp4")
        assert "nvfp4" in run("venv/bin/fastk", "inspect", "small")
    if source == "oldest":
        tests = "jit/test_targets.py", "runtime/test_process.py", "kernels/test_kernels.py", "formats/test_formats.py"
        run("venv/bin/python", "-m", "pytest", "-q", *[ROOT / "tests" / each for each in tests])
