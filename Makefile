PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
INSTALL = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt
BUILD_INPUTS = pyproject.toml setup.py constraints.txt $(shell find ppg_mpi/kernels/csrc -type f)

.PHONY: demo test lint docs bench gpu-check test-triton test-openmpi sanitize check-install

demo: $(VENV)/.installed
	mpirun -np 2 ppg-mpi train --preset demo

test: lint
	python -m pytest --quiet --numprocesses 2

lint: $(VENV)/.installed-dev
	ruff check .
	ruff format --check .
	mypy

docs: $(VENV)/.installed
	python scripts/settings_page.py > docs/settings.md

# BENCH names one module of scripts/bench. ARGS=--json prints JSON.
BENCH ?= everything
bench: $(VENV)/.installed-bench
	@python -m scripts.bench.$(BENCH) $(ARGS)

# Uses the Python that is active, since a GPU machine has its own build of torch.
gpu-check:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(PYTHON) -m pytest --quiet --numprocesses 4 -k cuda tests/training tests/parallel tests/ops
	$(PYTHON) -m scripts.bench.vtrace --device cuda
	$(PYTHON) -m scripts.bench.gpu

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(VENV)/bin/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(VENV)/bin/python
	@$(INSTALL) --editable '.[$*]' >&2
	@touch $@ $(VENV)/.installed
