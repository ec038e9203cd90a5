# Each target makes the virtual environment that it needs. Choose the interpreter with PYTHON=.
IS_RECENT = -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
PYTHON ?= $(shell for name in python3.15 python3 python; do $$name $(IS_RECENT) && command -v $$name && break; done)
VENV ?= .venv
BIN = $(abspath $(VENV))/bin
INSTALL = "$(BIN)/python" -m pip install --disable-pip-version-check --constraint constraints.txt
ONE_THREAD = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1
PYTEST = $(ONE_THREAD) "$(BIN)/pytest" -n 2 --dist loadfile -rfEs
QUARTO ?= quarto
# An environment whose Python is too old or gone, or that has no pip, is made anew.
ANEW := $(shell "$(BIN)/python" $(IS_RECENT) && "$(BIN)/python" -c 'import pip' 2>/dev/null || echo environment)

.PHONY: demo test test-all lint bench docs environment

demo: $(VENV)/.base
	"$(BIN)/cfstat" demo --output audit.html

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" tests

test-all: test
	$(PYTEST) -m slow tests
	$(PYTEST) --doctest-modules cfstat

lint: $(VENV)/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: $(VENV)/.bench
	"$(BIN)/python" benchmarks/run.py

docs: $(VENV)/.docs
	@command -v $(firstword $(QUARTO)) >/dev/null || { echo "make docs needs Quarto: https://quarto.org" >&2; exit 1; }
	$(ONE_THREAD) QUARTO_PYTHON="$(BIN)/python" $(QUARTO) render vignettes

# Only a folder that is an environment is ever emptied.
environment:
	@"$(PYTHON)" $(IS_RECENT) || { echo "cfstat needs Python 3.15 or later. Name one with PYTHON=." >&2; exit 1; }
	"$(PYTHON)" -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) "$(VENV)"

$(VENV)/.base: pyproject.toml constraints.txt $(ANEW)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable ".[dev]"
	touch $@

$(VENV)/.docs: $(VENV)/.base
	$(INSTALL) --editable ".[docs,files]"
	touch $@

# PyCFRL pins an old torch but runs on ours, so its dependencies are installed apart from it.
$(VENV)/.bench: $(VENV)/.base
	$(INSTALL) gymnasium scikit-learn tqdm
	$(INSTALL) --no-deps pycfrl==0.3.2
	touch $@
