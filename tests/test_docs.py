"""The examples in the docstrings, the README and the manual run, and print what they say."""

import doctest
import importlib
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import fastk as fk

ROOT = Path(__file__).parent.parent
OPTIONAL = ("torch", "dask", "onnxruntime")
MODULES = [
    module.name
    for module in pkgutil.walk_packages(fk.__path__, "fastk.")
    if ">>>" in Path(module.module_finder.find_spec(module.name).origin).read_text("utf-8")
]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if ">>>" in page.read_text("utf-8")]


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    public = {name: getattr(fk, name) for name in dir(fk) if name not in ("min", "max")}
    results = doctest.testmod(
        importlib.import_module(name),
        extraglobs=public | {"np": np, "min": min, "max": max} | vars(importlib.import_module(name)),
    )
    assert not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_examples(page, tmp_path, monkeypatch):
    text = page.read_text("utf-8").replace("```", "")
    for package in OPTIONAL:
        if f"import {package}" in text:
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(text, {"__name__": "manual"}, page.name, str(page), 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert results.attempted and not results.failed
