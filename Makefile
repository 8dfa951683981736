# Each target sets up what it needs in $(VENV), and does so again when setup.cfg changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# MaxText needs Python 3.12 or newer. This is the first that runs, on the PATH or from pyenv.
MAXTEXT_PYTHON ?= $(shell for python in $(PYTHON) python3.12 python3.13 \
    $${PYENV_ROOT:-$$HOME/.pyenv}/versions/3.1[2-9]*/bin/python; do \
    $$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null \
    && echo $$python && break; done)

NEWEST_PYTHON ?= $(lastword $(PYTHON) $(shell for python in python3.12 \
    $${PYENV_ROOT:-$$HOME/.pyenv}/versions/3.1[2-9]*/bin/python python3.13 python3.14; do \
    $$python -c '' 2>/dev/null && echo $$python; done; true))
CORE_TESTS := tests/pipelines/kinds tests/pipelines/fast tests/pipelines/engine/test_nodes.py \
    tests/pipelines/lane/test_faithful.py \
    tests/pipelines/sources/test_bookmarks.py tests/pipelines/plan/test_fixes.py \
    tests/replay/test_reading_code.py tests/state/test_state.py tests/state/test_state_fixtures.py \
    tests/supervisor/test_faults.py tests/devices/test_devices.py tests/trainer/test_skip.py \
    tests/shipping/test_pytrees.py
CORE_NEEDS := datasets 'fsspec[http]' hypothesis pytest pytest-timeout pytest-xdist
# The packages that only the trainers' environments have are tried there.
FORKED := tests/shipping/test_packages.py::test_a_well_known_package_works_in_forks_of_the_template
PYTEST := -m pytest -n 3 --dist loadfile
# The tests start thousands of workers, and each would compile what it imports.
COMPILE := -m compileall -q resilient_loader tests

.PHONY: demo test test-slow test-all test-oldest test-newest test-portable test-maxtext
.PHONY: test-frameworks lint dev other-envs bench

demo: $(VENV)/.installed
	$(BIN)/resilient-loader demo

test: dev
	$(BIN)/python $(COMPILE)
	$(BIN)/python $(PYTEST) -m 'not slow'

test-slow: dev
	$(BIN)/python $(COMPILE)
	$(BIN)/python $(PYTEST) -m slow

test-all: dev
	$(BIN)/python $(COMPILE)
	$(BIN)/python $(PYTEST)

test-oldest test-newest: test-%: .venv-%/.installed
	.venv-$*/bin/python $(COMPILE)
	.venv-$*/bin/python $(PYTEST) -m 'not slow' $(CORE_TESTS)

# Every worker is a fresh interpreter there, so the tests that start hundreds are left out.
test-portable: dev
	$(BIN)/python $(COMPILE)
	PYTHONPATH=$(CURDIR)/tests/support/portable $(BIN)/python $(PYTEST) -m 'not forks and not slow' \
	    tests/pipelines/kinds/test_stream.py tests/supervisor/test_faults.py tests/state/test_state.py

# pip compiles nothing there, so the first run must be allowed to keep what it compiles.
test-maxtext: .venv-maxtext/.installed
	PYTHONDONTWRITEBYTECODE= .venv-maxtext/bin/python -m pytest -n 2 --dist loadgroup tests/maxtext \
	    $(foreach name,sentencepiece tokenizers transformers optax flax,'$(FORKED)[$(name)]')

test-frameworks: .venv-frameworks/.installed
	PYTHONDONTWRITEBYTECODE= .venv-frameworks/bin/python -m pytest -n 2 tests/frameworks '$(FORKED)[torch]'

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: $(VENV)/.installed-dev

other-envs: .venv-oldest/.installed .venv-newest/.installed .venv-maxtext/.installed \
    .venv-frameworks/.installed

# torch is large and only a peer to compare with, so the benchmarks have their own environment.
bench: .venv-bench/.installed
	for name in "throughput --files" throughput map_workers reader_threads scaling recovery streaming everyday soak; do \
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

.venv-frameworks/.installed: setup.cfg tests/frameworks/requirements.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/python -m pip install --quiet --no-compile --editable . --requirement tests/frameworks/requirements.txt
	touch $@

.venv-oldest/.installed: setup.cfg
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --editable . jax==0.7.0 grain==0.2.18 'ml-dtypes<0.7' $(CORE_NEEDS)
	touch $@

.venv-newest/.installed: setup.cfg
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade --editable . jax grain $(CORE_NEEDS)
	touch $@
