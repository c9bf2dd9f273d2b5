PYTHON ?= python3
BIN = .venv/bin
# Modules are compiled once, when first imported, which is quicker than compiling all that pip installs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test demo lint unit format bench docs

test: lint unit

unit: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: .venv/installed
	@$(BIN)/python -m examples.founding

format: .venv/installed
	$(BIN)/ruff check --fix --quiet . || true
	$(BIN)/ruff format .

docs: .venv/installed
	$(BIN)/python docs/make_rules.py > docs/rules.md

bench: .venv/installed
	$(BIN)/python benchmarks/contract.py
	$(BIN)/python benchmarks/fused.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
