# Every target sets up what it needs in $(VENV). For a GPU: make test PADDLE=paddlepaddle-gpu
PYTHON ?= python3
VENV ?= .venv
PADDLE ?= $(shell sed -n 's/^cpu = \["\([^"]*\)".*/\1/p' pyproject.toml)
TEXT ?=
ARGS ?=

BIN := $(VENV)/bin
NATIVE := $(shell find custom_ops tests tools -name '*.cc' -o -name '*.h' -o -name '*.cu*')
DEMO := examples/train.py $(if $(TEXT),"$(TEXT)") --steps 150

.PHONY: demo test bench lint clean

demo: $(VENV)/with-demo
	rm -rf runs/demo
	$(BIN)/python -m paddle_moe
	$(BIN)/python $(DEMO) --out runs/demo/alone
	$(BIN)/python tools/launch.py 2 $(DEMO) --ep 2 --out runs/demo/two-ranks

test: $(VENV)/with-test
	$(BIN)/pytest $(ARGS)

bench: $(VENV)/with-bench
	$(BIN)/python tools/bench.py $(ARGS)

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

clean:
	rm -rf $(VENV) build dist *.egg-info paddle_moe/*.so

$(VENV)/has-paddle: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip setuptools wheel
	$(BIN)/pip install --quiet '$(PADDLE)'
	touch $@

$(VENV)/with-%: $(VENV)/has-paddle setup.py $(filter custom_ops/%,$(NATIVE))
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[$*]'
	touch $@
