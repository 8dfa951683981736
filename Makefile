# Each target sets up what it needs in $(VENV), and does so again when setup.cfg changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint dev bench

demo: $(VENV)/.installed
	$(BIN)/resilient-loader demo

test: dev
	$(BIN)/python -m pytest -n 3 --dist loadfile

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: $(VENV)/.installed-dev

# torch is large and only a peer to compare with, so the benchmarks have their own environment.
bench: .venv-bench/.installed
	for name in throughput scaling recovery soak; do \
	    .venv-bench/bin/python -m benchmarks.$$name --output benchmarks/results || failed=1; \
	done; .venv-bench/bin/python -m benchmarks.agreement || failed=1; \
	.venv-bench/bin/python -m benchmarks.report && test -z "$$failed"

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: setup.cfg | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed

.venv-bench/.installed: setup.cfg benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable . --requirement benchmarks/requirements.txt
	touch $@
