PYTHON ?= python3
BIN := .venv/bin
.PHONY: run test lint test-interop test-full test-arm64 test-windows bench report docs tune

run: .venv/demo.installed
	$(BIN)/python examples/blend.py $(ARGS)

test: .venv/test.installed
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Once this has installed PyTorch, xarray and pandas, `make test` runs their quick tests too.
test-interop: .venv/test.installed .venv/test-interop.installed
	$(BIN)/pytest -q -n auto tests/interop $(ARGS)

# The comparisons with llama.cpp, here and in `bench`, run where its programs are on the PATH.
test-full: .venv/test.installed .venv/test-interop.installed .venv/demo.installed .venv/bench.installed .venv/torch-peers.installed
	$(BIN)/pytest -q -n auto --dist worksteal -m "" $(ARGS)

test-arm64: .venv/test.installed
	PATH="$(CURDIR)/$(BIN):$$PATH" tools/test_arm64.sh $(ARGS)

test-windows: .venv/test.installed
	PATH="$(CURDIR)/$(BIN):$$PATH" tools/test_windows.sh $(ARGS)

bench: .venv/test.installed .venv/torch-peers.installed
	$(BIN)/pytest -q bench $(ARGS)

report: .venv/bench.installed
	$(BIN)/python -m bench.report

docs: .venv/docs.installed
	$(BIN)/python tools/site_pages.py
	$(BIN)/zensical build --strict --clean

tune: .venv/demo.installed
	$(BIN)/python -m fastk tune $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@

# Without their own requirements, which would replace PyTorch.
.venv/torch-peers.installed: .venv/bench.installed
	$(BIN)/pip install -q --no-deps executorch==1.4.1 torchao==0.18.0 compressed-tensors==0.21.0
	$(BIN)/pip install -q flatbuffers packaging pandas pyyaml ruamel.yaml tabulate expecttest pydantic loguru psutil
	@touch $@
