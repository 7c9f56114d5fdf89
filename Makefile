# Every target sets up what it needs. `make run ARGS="--env cartpole"` passes options on.

PYTHON ?= python3
PYTHON_312 ?= python3.12
BIN := .venv/bin
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)

# Debian's names. The window tests need a virtual screen, a browser and software OpenGL.
SYSTEM_PACKAGES := xvfb xauth xdotool chromium libgl1 libegl1 libgl1-mesa-dri libglx-mesa0 libegl-mesa0

# Three workers keep two cores busy, since many tests wait for another process.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: run test quick isaac gpu h100 soak dips faults deployments lint system-packages bytecode

run: .venv/installed
	$(BIN)/batchstudio $(ARGS)

test: .venv/installed-dev .venv/cuda-compiler system-packages bytecode .venv/probe-3.11/installed .venv/probe-3.3/installed .venv/probe-newton/installed .venv/rsl-rl-6
	$(PYTEST) $(ARGS)

quick: .venv/installed-dev bytecode
	$(PYTEST) -m "not slow" $(ARGS)

# Isaac Lab takes 7.5 GB and needs Python 3.12, so `make test` leaves it out.
isaac: .venv/installed-dev bytecode .venv/probe-isaac/installed
	$(BIN)/pytest tests/isaac_lab/test_*.py $(ARGS)

# Where PYTHONDONTWRITEBYTECODE is set, each process of the tests would compile the source again.
bytecode: .venv/installed-dev
	$(BIN)/python -m compileall -q batchstudio tests/support

# `make gpu WITH=python3` uses the packages that a Python has, and installs none.
gpu: $(if $(WITH),,.venv/installed-dev .venv/probe-newton/installed)
	$(or $(WITH),$(BIN)/python) -m tests.on_gpu $(ARGS)

h100: .venv/installed-dev .venv/cuda-compiler
	PYTHONPATH=.venv/cuda-compiler $(BIN)/python -m tests.h100 $(ARGS)

soak: .venv/installed-dev system-packages
	xvfb-run --auto-servernum --server-args "-screen 0 1280x800x24" $(BIN)/python -m tests.soak $(ARGS)

dips: .venv/installed-dev
	$(BIN)/python -m tests.dips $(ARGS)

faults: .venv/installed-dev .venv/probe-3.11/installed
	$(BIN)/python -m tests.faults $(ARGS)

deployments: .venv/installed-dev .venv/probe-3.11/installed
	$(BIN)/python -m tests.deployments $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[playground,warp$(CUDA)]'
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev$(CUDA)]'
	touch $@

# The environments of trainers that have only the probe, each with another MuJoCo.
.venv/probe-3.11/installed: PACKAGES := mjlab==1.6.1 torch==2.13.0 gymnasium==1.4.0 stable-baselines3==2.9.2
.venv/probe-3.3/installed: PACKAGES := mujoco==3.3.0 'numpy==1.26.*'
.venv/probe-newton/installed: PACKAGES := 'newton[sim]==1.9.0'
.venv/probe-isaac/installed: PACKAGES := 'isaaclab[ovphysx]==3.0.0'
.venv/probe-isaac/installed: PYTHON := $(PYTHON_312)
.venv/probe-%/installed: packaging/probe/pyproject.toml $(shell find batchstudio -name '*.py')
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PACKAGES) ./packaging/probe
	touch $@

# mjlab needs RSL-RL 5. A test puts this version ahead of it on the path.
.venv/rsl-rl-6: | $(BIN)/pip
	rm -rf $@.partial
	$(BIN)/pip install --quiet --no-deps --target $@.partial 'rsl-rl-lib==6.1.*'
	mv $@.partial $@

# XLA's compiler for NVIDIA's cards, which needs none. It is kept apart from the other packages,
# where JAX would warn in every process that it finds no card.
.venv/cuda-compiler: .venv/installed-dev
	rm -rf $@ $@.partial
	version=$$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)') && \
	  $(BIN)/pip install --quiet --no-deps --target $@.partial jax-cuda12-plugin==$$version \
	    jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12 nvidia-cuda-runtime-cu12
	mv $@.partial $@

system-packages:
	@if ! command -v apt-get >/dev/null; then \
	  echo "There is no apt-get. The window tests need this system's own: $(SYSTEM_PACKAGES)"; \
	elif ! dpkg --status $(SYSTEM_PACKAGES) >/dev/null 2>&1; then \
	  as_root=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	  $$as_root apt-get update -qq && $$as_root env DEBIAN_FRONTEND=noninteractive \
	    apt-get install -qq --no-install-recommends $(SYSTEM_PACKAGES) >/dev/null; \
	fi
