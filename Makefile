# Each target sets up what it needs in $(VENV), and does so again when setup.cfg changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# MaxText needs Python 3.12 or newer. This is the first that runs, on the PATH or from pyenv.
MAXTEXT_PYTHON ?= $(shell for python in $(PYTHON) python3.12 python3.13 \
    $${PYENV_ROOT:-$$HOME/.pyenv}/versions/3.1[2-9]*/bin/python; do \
    $$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null \
    && echo $$python && break; done)

.PHONY: demo test test-maxtext lint dev bench

demo: $(VENV)/.installed
	$(BIN)/resilient-loader demo

test: dev
	$(BIN)/python -m pytest -n 3 --dist loadfile

# pip compiles nothing there, so the first run must be allowed to keep what it compiles.
test-maxtext: .venv-maxtext/.installed
	PYTHONDONTWRITEBYTECODE= .venv-maxtext/bin/python -m pytest tests/maxtext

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

.venv-maxtext/.installed: setup.cfg tests/maxtext/requirements.txt
	@test -n "$(MAXTEXT_PYTHON)" || { echo "Python 3.12 or newer is needed: run make test-maxtext MAXTEXT_PYTHON=/path/to/python"; exit 1; }
	$(MAXTEXT_PYTHON) -m venv .venv-maxtext
	.venv-maxtext/bin/python -m pip install --quiet --no-compile --editable . --requirement tests/maxtext/requirements.txt
	touch $@
