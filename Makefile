PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-hub lint wheel bench reproduce

run: .venv/.dev
	$(BIN)/jaxinterp study --out runs/study

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not hub"

test-hub: .venv/.dev
	$(BIN)/pytest -q -m hub

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: .venv/.dev
	PYTHON=$(PYTHON) bash .ci/wheel

# The peers get an environment of their own, so that .venv stays free of torch.
# PEERS=.venv leaves them out, and any other folder that has them will do.
PEERS ?= .venv-peers
bench: .venv/.dev $(PEERS)/pyvenv.cfg
	$(BIN)/python eval/bench/run.py --peer-python $(PEERS)/bin/python $(ARGS)

reproduce: .venv/.dev
	$(BIN)/python eval/reproduce.py

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.dev: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[dev]"
	touch $@

TORCH ?= torch
.venv-peers/pyvenv.cfg:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet "$(TORCH)" \
	  && .venv-peers/bin/python -m pip install --quiet ".[peers]" || { rm -rf .venv-peers; false; }
