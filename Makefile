PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DOCS_READY := .venv/.docs-ready
# Only its scripts are read, which run on newer Pythons than it declares.
CLEANRL := cleanrl==1.2.0
export OMP_NUM_THREADS ?= 1

.PHONY: demo test test-slow test-versions test-simulators lint bench docs

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python $(CLEANRL)
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(DOCS_READY): requirements-docs.txt $(READY)
	$(BIN)/pip install --quiet --no-deps -r requirements-docs.txt
	touch $@

demo: $(READY)
	$(BIN)/python examples/ppo_continuous_action.py --model runs/demo.pt
	$(BIN)/python examples/ppo_continuous_action.py --model runs/demo.pt --eval-only

test: $(READY)
	$(BIN)/pytest -q -n 2

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 -m slow

test-versions: test
	scripts/version_sets.sh

test-simulators:
	scripts/simulators.sh

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.speed

docs: $(DOCS_READY)
	$(BIN)/mkdocs build
