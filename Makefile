PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: run test lint pytest test-slow bench

run: .venv/installed
	$(BIN)/python -m unlearn fit --config configs/permu_tok.yaml

test: .venv/installed-dev
	$(MAKE) --jobs 2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -m slow

bench: .venv/installed
	$(BIN)/python -m benchmarks.speed

.venv/installed: setup.cfg constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev]'
	touch $@
