PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt
TRAIN = $(BIN)/python examples/train.py --multirun
EXPERIMENTS = baseline,deep_supervision,ctc_baseline,interctc,moe_baseline,moe_balanced,student_baseline,distillation

.PHONY: demo test lint experiments bench

demo: $(VENV)/.examples
	rm -rf outputs/demo
	$(TRAIN) experiment=baseline,deep_supervision hydra.sweep.dir=outputs/demo
	$(BIN)/python examples/report.py curves outputs/demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

experiments: $(VENV)/.examples
	rm -rf outputs/experiments
	$(TRAIN) experiment=$(EXPERIMENTS) seed=0,1,2 hydra.sweep.dir=outputs/experiments
	$(BIN)/python examples/report.py table outputs/experiments docs/experiments.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[examples]'
	touch $@

$(VENV)/.dev: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[examples,pretrained,dev]'
	touch $@
