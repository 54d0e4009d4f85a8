PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := JAX_PLATFORMS=cpu $(BIN)/pytest --numprocesses auto --maxprocesses 4
JAXLIB = $$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)')
BENCHMARKS ?= $(basename $(notdir $(shell grep -l __main__ experiments/benchmarks/[a-z]*.py))) llm wide accelerate

.PHONY: train test test-optimized test-peers test-accelerators test-processors test-arm test-notebooks test-privacy test-install docs lint bench gpu

train: $(VENV)/.installed
	$(BIN)/sneppx train $(ARGS)

test: $(VENV)/.installed-dev
	$(PYTEST) --dist loadfile $(ARGS)

# The other targets ask XLA for unoptimised code, which compiles faster. This one keeps its default flags.
OPTIMIZED := (first_derivatives and (ragged or small or every-option or cropped)) or (half_precision and bfloat16)
OPTIMIZED += or test_norms or test_padding
test-optimized: $(VENV)/.installed-dev
	XLA_FLAGS= $(PYTEST) --dist worksteal tests/kernels/test_conformance.py tests/kernels/test_norms.py \
		tests/kernels/test_padding.py -k '$(OPTIMIZED)' $(ARGS)

test-peers: $(VENV)/.installed-dev $(VENV)/.installed-peers
	$(PYTEST) --dist loadfile -m peers tests/peers tests/test_docs.py $(ARGS)

test-accelerators: $(VENV)/.installed-dev $(VENV)/.installed-peers $(VENV)/.installed-cuda-plugin $(VENV)/.installed-xla-gpu
	$(PYTEST) --dist worksteal -o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true \
		-m accelerators tests/accelerators $(ARGS)

test-processors: $(VENV)/.installed-dev
	$(PYTEST) -m processors tests/kernels/test_processors.py $(ARGS)

test-arm: $(VENV)/.installed-dev
	$(BIN)/python -m tests.arm $(ARGS)

test-notebooks: $(VENV)/.installed-dev $(VENV)/.installed-notebooks
	$(PYTEST) --dist worksteal -m notebooks tests/test_notebooks.py $(ARGS)

test-privacy: $(VENV)-privacy/.installed
	JAX_PLATFORMS=cpu $(VENV)-privacy/bin/pytest -m privacy tests/privacy $(ARGS)

test-install: $(VENV)/.installed-dev
	.ci/install $(BIN)/uv $(BIN)/python $$(.ci/python312)

docs: $(VENV)/.installed-dev
	$(BIN)/python docs/draw_headlines.py
	$(BIN)/zensical build --clean --strict

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-bench
	for name in $(BENCHMARKS); do JAX_PLATFORMS=cpu $(BIN)/python -m experiments.benchmarks.$$name || exit; done

# PyTorch's CUDA build may bring another Triton, so the gpu extra comes after it.
gpu: $(VENV)/.installed-dev $(VENV)/.installed-peers $(VENV)/.installed-gpu
	$(BIN)/python -m experiments.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)-privacy/.installed: pyproject.toml | $(VENV)/.installed-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable '.[privacy-checks]'
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

# jax-triton needs the plugin's library to lower a call. Its dependency is the GPU runtime, which is large, and which
# JAX would try to start in every process.
$(VENV)/.installed-cuda-plugin: $(VENV)/.installed-accelerator-checks
	$(BIN)/python -m pip install --quiet --no-deps jax-cuda13-plugin==$(JAXLIB)
	touch $@

# That runtime holds XLA's GPU compiler, which also needs ptxas and libdevice. They get a folder off the path.
$(VENV)/.installed-xla-gpu: $(VENV)/.installed-accelerator-checks
	rm -rf $(VENV)/xla-gpu
	$(BIN)/python -m pip install --quiet --no-deps --target $(VENV)/xla-gpu \
		jax-cuda13-pjrt==$(JAXLIB) 'nvidia-cuda-nvcc==13.0.*' 'nvidia-nvvm==13.0.*'
	touch $@
