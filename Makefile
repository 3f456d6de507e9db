PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check quick benchmark cuda-check

demo: .venv/installed
	$(BIN)/gpulinks run examples/site -o demo
	$(BIN)/gpulinks search demo rocket --top 3

test: check
	$(BIN)/pytest -n 2 --dist loadfile

quick: check
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks

cuda-check: .venv/installed-dev
	$(BIN)/python -m benchmarks.cuda_check

# An install copies the presets, so a change to one installs again.
.venv/installed: pyproject.toml $(wildcard configs/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
