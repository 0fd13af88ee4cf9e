PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
READY := .venv/.installed

.PHONY: demo test lint benchmark replay prior operators

demo: $(READY)
	$(BIN)/python examples/demo.py build/demo

test: $(READY)
	$(BIN)/python -m pytest -q

benchmark: $(READY)
	$(INSTALL) -e '.[benchmark]'
	mkdir -p build
	$(BIN)/python benchmarks/compare.py --chart build/performance.png
	$(BIN)/python benchmarks/overheads.py

replay: $(READY)
	$(INSTALL) -e '.[benchmark]'
	mkdir -p build
	$(BIN)/python benchmarks/search/replay.py --chart build/replay.png

prior: $(READY)
	$(BIN)/python benchmarks/search/prior.py

operators: $(READY)
	$(BIN)/python docs/operators.py > docs/operators.md

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e '.[dev]'
	touch $@
