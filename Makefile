# Every target sets up what it needs in $(VENV). For a GPU: make test PADDLE=paddlepaddle-gpu
PYTHON ?= python3
VENV ?= .venv
PADDLE ?= $(shell sed -n 's/^cpu = \["\([^"]*\)".*/\1/p' pyproject.toml)
TEXT ?=
ARGS ?=

SHELL := bash
.SHELLFLAGS := -o pipefail -c
BIN := $(VENV)/bin
NATIVE := $(shell find custom_ops tests benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cu*')
DEMO := examples/train.py $(if $(TEXT),"$(TEXT)") --steps 150 --quiet

# Without cached bytecode, every rank of every launch compiles the package and the tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test docs bench lint clean

# Paddle warns of a missing compiler cache whenever it is imported, and logs every connection. Its
# launcher warns of the loopback address, and lists a flag that Paddle has set itself.
LAUNCH_NOISE := '^LAUNCH WARNING.*127.0.0.1$$|^=====|^FLAGS.name=.FLAGS_enable_pir'
demo: export PYTHONWARNINGS := ignore:No ccache found,error:::paddle_moe
demo: export GLOG_minloglevel := 2
demo: $(VENV)/with-demo
	@rm -rf runs/demo
	@$(BIN)/python -m paddle_moe
	@printf '\nTraining in one process\n'
	@$(BIN)/python $(DEMO) --out runs/demo/alone
	@printf '\nThe same on two ranks, with half of the experts on each\n'
	@$(BIN)/python tools/launch.py 2 $(DEMO) --ep 2 --out runs/demo/two-ranks 2>&1 \
	  | grep --line-buffered -Ev $(LAUNCH_NOISE)
	@$(BIN)/python examples/compare_runs.py runs/demo/alone runs/demo/two-ranks

test: $(VENV)/with-test
	$(BIN)/pytest -q -n 2 --dist loadgroup -m 'not slow' $(ARGS)

docs: export PYTHONWARNINGS := ignore:No ccache found
docs: $(VENV)/with-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs site
	@echo 'Open site/index.html'

bench: $(VENV)/with-bench
	$(BIN)/python benchmarks/kernels.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/exact_and_adaptive.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/compact_state.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/muon.py)
	$(if $(ARGS),,$(BIN)/python tools/launch.py 2 benchmarks/muon.py)
	$(if $(ARGS),,$(BIN)/python tools/launch.py 2 benchmarks/reduce.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/checkpoint.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/checkpoint_metadata.py)
	$(if $(ARGS),,$(BIN)/python tools/launch.py 2 benchmarks/listed_experts.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/moe_layer.py)
	$(if $(ARGS),,$(BIN)/python tools/launch.py 2 benchmarks/model_loading.py --tp 2)
	$(if $(ARGS),,$(BIN)/python tools/launch.py 2 benchmarks/forward_backward.py)

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

clean:
	rm -rf $(VENV) build dist site *.egg-info paddle_moe/*.so

$(VENV)/has-paddle: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip setuptools wheel
	$(BIN)/pip install --quiet '$(PADDLE)'
	touch $@

$(VENV)/with-%: $(VENV)/has-paddle setup.py $(filter custom_ops/%,$(NATIVE))
	PYTHONWARNINGS='ignore:Editable installation' \
	  $(BIN)/pip install --quiet --no-build-isolation --editable '.[$*]'
	touch $@
