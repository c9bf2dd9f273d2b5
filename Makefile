PYTHON ?= python3
BIN = .venv/bin
# Modules are compiled once, when first imported, which is quicker than compiling all that pip installs.
unexport PYTHONDONTWRITEBYTECODE

VLLM ?= 0.35.0
ENGINE = .engines/vllm-$(VLLM)$(if $(ASCEND),-ascend-$(ASCEND))
SITE = -c "import site; print(site.getsitepackages()[0])"

.PHONY: test demo demo-sweep engine lint unit format bench docs

test: lint unit

unit: .venv/installed
	$(MAKE) engine VLLM=0.35.0 ASCEND=0.35.0rc1
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: .venv/installed
	@$(BIN)/python -m examples.founding

demo-sweep:
	$(MAKE) engine VLLM=0.27.1 ASCEND=
	.engines/vllm-0.27.1/bin/shapecheck sweep --scenario full-graph+v2/joining; test $$? = 1

engine: $(ENGINE)/installed
	@echo "To sweep, run: source $(ENGINE)/bin/activate"

# It borrows the packages of .venv. The engine's own requirements would bring CUDA's libraries.
$(ENGINE)/installed: | .venv/installed
	$(PYTHON) -m venv $(ENGINE)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(ENGINE)/bin/python $(SITE))/shared.pth"
	$(ENGINE)/bin/pip install --quiet --no-compile --no-deps --ignore-installed --editable . \
		vllm==$(VLLM) $(if $(ASCEND),vllm-ascend==$(ASCEND))
	touch $@

format: .venv/installed
	$(BIN)/ruff check --fix --quiet . || true
	$(BIN)/ruff format .

docs: .venv/installed
	$(BIN)/python docs/make_listing.py > listing.tmp && mv listing.tmp shapecheck/core/contracts/listing.json
	$(BIN)/python docs/make_rules.py
	$(BIN)/python docs/make_examples.py > examples.tmp && mv examples.tmp shapecheck/cli/examples.json

bench: .venv/installed
	$(BIN)/python benchmarks/contract.py
	$(BIN)/python benchmarks/fused.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
