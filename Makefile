PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt
TRAIN = $(BIN)/python examples/train.py --multirun
EXPERIMENTS = baseline,deep_supervision,ctc_baseline,interctc,moe_baseline,moe_balanced,student_baseline,distillation
QUICK = accessmix $(addprefix tests/,edit losses mixin/test_mixin.py capture/test_capture*.py \
	core/gradients core/sites/test_ranges.py core/sites/test_selectors.py core/test_watching.py \
	core/functions/test_function_sites.py dump/test_dump_tokens.py engines/test_checkpointing.py \
	observe/test_compare.py observe/test_monitor.py observe/test_trace.py training/test_attach.py \
	training/test_aux_losses.py training/test_counting.py training/test_teachers.py \
	training/test_term_options.py)
# These tests show where the models of transformers 4 are built in other ways.
ON_OLD_MODELS = $(addprefix tests/, \
	'integrations/test_transformers_families.py::test_the_gradient_at_a_frozen_hidden_state_is_whole_or_refused[llama]' \
	training/test_drafts.py::test_mtp_with_learnt_positions_ignores_the_padding_before \
	training/test_positions.py::test_a_vision_tower_never_gets_the_mask_of_the_text)

# Each process of the tests would compile the package, and pytest would rewrite each test file.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-shuffled lint experiments bench test-nemo test-deepspeed test-floors

demo: $(VENV)/.examples
	@rm -rf outputs/demo
	@$(TRAIN) experiment=baseline,deep_supervision hydra.sweep.dir=outputs/demo hydra/hydra_logging=disabled
	@$(BIN)/python examples/report.py curves outputs/demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --no-compile -k "not memory and not on_ranks" $(QUICK)

test-shuffled: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --random-order-bucket=global

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

experiments: $(VENV)/.examples
	rm -rf outputs/experiments
	$(TRAIN) experiment=$(EXPERIMENTS) seed=0,1,2 hydra.sweep.dir=outputs/experiments
	$(TRAIN) experiment=fixed_weight,gradient_share unit=1e-3,1,1e3 seed=0,1,2 hydra.sweep.dir=outputs/experiments/units
	$(BIN)/python examples/report.py table outputs/experiments docs/experiments.md

bench: $(VENV)/.dev .venv-peers/.done .venv-nemo/.done .venv-vocabulary/.done
	$(BIN)/python benchmarks/run.py --peers .venv-peers/bin/python --nemo .venv-nemo/bin/python
	PYTHONPATH=$(CURDIR) .venv-vocabulary/bin/python benchmarks/vocabulary.py

# The tests of these libraries are skipped where they are missing, so the import comes first.
test-nemo: .venv-nemo/.tests
	.venv-nemo/bin/python -c "import nemo"
	PYTHONPATH=$(CURDIR) .venv-nemo/bin/python -m pytest tests/integrations/test_nemo.py

test-deepspeed: .venv-deepspeed/.done
	.venv-deepspeed/bin/python -c "import deepspeed"
	PYTHONPATH=$(CURDIR) .venv-deepspeed/bin/python -m pytest tests/integrations/test_*deepspeed*.py

test-floors: .venv-floors/.done
	PYTHONPATH=$(CURDIR) .venv-floors/bin/python -m pytest --numprocesses 2 --dist loadgroup \
		$(filter-out %deepspeed.py,$(wildcard $(addprefix tests/integrations/test_,*trainer* lightning*))) \
		$(ON_OLD_MODELS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[examples]'
	touch $@

$(VENV)/.dev: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[examples,pretrained,dev]'
	touch $@

# DeepSpeed stays apart: where it is installed, Accelerate and transformers import it.
.venv-deepspeed/.done: tests/requirements-deepspeed.txt constraints.txt
	$(PYTHON) -m venv .venv-deepspeed
	.venv-deepspeed/bin/python -m pip install --quiet --constraint constraints.txt torch
	.venv-deepspeed/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

.venv-floors/.done: tests/requirements-floors.txt constraints.txt
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/python -m pip install --quiet --constraint constraints.txt torch
	.venv-floors/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv-nemo/.tests: .venv-nemo/.done
	.venv-nemo/bin/python -m pip install --quiet pytest-timeout
	touch $@

# The peers stay apart: they pin other versions, and some patch torch.
.venv-%/.done: benchmarks/requirements-%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --requirement $<
	touch $@
