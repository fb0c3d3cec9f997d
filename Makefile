# Each target sets up what it needs: uv in .tools, and the locked packages in .venv.
UV := .tools/bin/uv
BIN := .venv/bin
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal
# uv looks for Python 3.12 or later on PATH, where pyenv shows only its active version.
PYENV := $(subst $(eval) ,:,$(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[2-9]*/bin))

.PHONY: setup demo test test-all test-arm64 test-ecosystem test-jax-0.11 test-lowest lint docs tutorial apple bench bench-quick catalogue gpu-check cuda-compile

setup: $(UV)
	PATH="$(PATH):$(PYENV)" $(UV) sync --frozen --compile-bytecode --quiet

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet --disable-pip-version-check uv

demo: setup
	$(BIN)/python examples/demo.py out

test: setup
	$(PYTEST)

test-all: setup
	$(PYTEST) -m ""
	$(MAKE) test-ecosystem cuda-compile

# Libraries under as_default(). They hold other packages back, and importing pymc-bart registers
# its step method, so they have an environment of their own.
ECOSYSTEM := out/ecosystem
test-ecosystem: $(UV)
	PATH="$(PATH):$(PYENV)" $(UV) venv --quiet --allow-existing --python ">=3.12" $(ECOSYSTEM)
	$(UV) pip install --quiet --python $(ECOSYSTEM) --editable . \
		--requirement tests/ecosystem/requirements.txt
	OPENBLAS_NUM_THREADS=1 $(ECOSYSTEM)/bin/pytest tests/ecosystem

# The oldest supported JAX, which is also the one that Apple's plugin needs. TESTS picks files.
test-jax-0.11: setup
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --target out/jax-0.11 \
		"jax==0.11.*" "jaxlib==0.11.*"
	PYTHONPATH=$(CURDIR)/out/jax-0.11 $(PYTEST) $(TESTS)

# The lowest version of each dependency that pyproject.toml allows, on the oldest Python. The test
# tools have no floors, so they are added afterwards, around those versions. TESTS picks files.
LOWEST := out/lowest
test-lowest: $(UV)
	PATH="$(PATH):$(PYENV)" $(UV) venv --quiet --allow-existing --python 3.12 $(LOWEST)
	$(UV) pip compile --quiet --python $(LOWEST) --resolution lowest-direct --upgrade \
		--extra blackjax --extra numpyro pyproject.toml --output-file $(LOWEST)/floors.txt
	$(UV) pip install --quiet --python $(LOWEST) --requirement $(LOWEST)/floors.txt \
		--group dev --editable .
	$(subst $(BIN),$(LOWEST)/bin,$(PYTEST)) $(TESTS)

# Machine code, special functions and a fit on an emulated arm64 processor, from an x86-64 Debian.
# Compiling is 40 times as slow there, so the largest functions are left out. TESTS picks others.
ON_ARM64 := tests/lowering/fused/test_functions.py tests/numerics/special/test_accuracy.py \
	tests/lowering/fused/test_plan.py::test_rows_that_fill_up_the_last_block_add_nothing \
	tests/target/test_fusion.py::test_a_fit_in_the_loop_has_the_posterior_that_quadrature_gives \
	-k "not (large or CInv or IncInv or IncC or quantile or hyp2f1 or Jv or Ive- or Kve or wronskian)"
test-arm64: setup
	tests/arm64.sh $(or $(TESTS),$(ON_ARM64))

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The reference is read from the source without importing it, so this needs the docs group alone.
docs: $(UV)
	PATH="$(PATH):$(PYENV)" UV_PROJECT_ENVIRONMENT=out/docs \
		$(UV) run --quiet --frozen --only-group docs zensical build --clean --strict

# Rewrites the tutorial's printed output and plots.
tutorial: setup
	$(BIN)/python -m tests.test_manual

# On a Mac. The plugin needs an older JAX than the lock's, so this has an environment of its own.
apple: $(UV)
	PATH="$(PATH):$(PYENV)" UV_PROJECT_ENVIRONMENT=out/apple JAX_PLATFORMS=mps,cpu \
		$(UV) run --frozen --no-dev --extra apple python -m benchmarks.apple

# PART picks one part, and DEVICE=cpu rehearses on the vectorised driver. Where uv cannot reach an
# index, run the module with any Python that has leapjet's dependencies.
DEVICE := gpu
gpu-check: $(UV)
	PATH="$(PATH):$(PYENV)" $(if $(filter cpu,$(DEVICE)),,UV_PROJECT_ENVIRONMENT=out/cuda) \
		$(UV) run --frozen $(if $(filter cpu,$(DEVICE)),,--extra cuda) \
		python -m benchmarks.gpu_check --device $(DEVICE) $(PART)

# Compiles for an H100 on any x86-64 Linux, with no GPU. NAMES picks models, and publishes nothing.
CUDA := $(CURDIR)/out/cuda-plugin
cuda-compile: setup
	jax=$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)") && \
		$(UV) pip install --quiet --python $(BIN)/python --no-deps --target $(CUDA) \
		jax-cuda13-plugin==$$jax jax-cuda13-pjrt==$$jax "nvidia-cuda-nvcc==13.0.*"
	PATH="$(CUDA)/nvidia/cu13/bin:$(PATH)" JAX_PLATFORMS=cpu PYTHONPATH=$(CUDA) \
		$(BIN)/python -m benchmarks.cuda_compile $(NAMES)

# Hours. Nothing else should run meanwhile.
bench: setup test-ecosystem
	$(BIN)/python -m benchmarks.run --publish --results benchmarks/runs/speed.jsonl
	$(BIN)/python -m benchmarks.mechanisms --publish
	$(BIN)/python -m benchmarks.hard
	$(BIN)/python -m benchmarks.gradients
	$(BIN)/python -m benchmarks.cores
	$(BIN)/python -m benchmarks.edits
	$(BIN)/python -m benchmarks.growth
	$(ECOSYSTEM)/bin/python -m benchmarks.approximations
	$(BIN)/python -m benchmarks.smc
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.forward
	$(BIN)/python -m benchmarks.precision
	$(BIN)/python -m benchmarks.many
	$(BIN)/python -m benchmarks.accuracy --publish
	$(BIN)/python -m benchmarks.catalogue --publish

MODELS := schools kalman
bench-quick: setup
	$(BIN)/python -m benchmarks.run --suites speed --models $(MODELS)

# Other people's models at the defaults, which takes about 20 minutes on 2 cores.
catalogue: setup
	$(BIN)/python -m benchmarks.catalogue
