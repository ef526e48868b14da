# Each target creates the environments that it needs.

NEWEST_JAX := 0.12.1
OLDEST_JAX := 0.11.2
OLDEST_TRANSFORMERS := 5.17.*

PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$p && break; done)
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9]\+')
CUDA ?= $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))

# The kernels have run on hardware under the oldest JAX, and only the newest can interpret them on a CPU.
JAX ?= $(if $(CUDA),$(OLDEST_JAX),$(NEWEST_JAX))

comma := ,
# PyPI's torch brings CUDA 13's libraries, which overwrite CUDA 12's. Without it, its tests are skipped.
TEST_EXTRAS := dev$(if $(filter cuda12,$(CUDA)),,$(comma)torch)
VENV = $(or $(PYTHON),$(error jattn needs Python 3.12 or newer: pass PYTHON=/path/to/python)) -m venv $(@D) \
	&& $(@D)/bin/python -m pip install --quiet --constraint constraints.txt uv
INSTALL = $(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --constraint constraints.txt
PYTEST := -m pytest --quiet --numprocesses auto --maxprocesses 12 --dist worksteal $(if $(THOROUGH),--thorough)

AS_CARD := $(if $(CARD),--card $(CARD))

# Without bytecode, every test process compiles JAX and torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint contract other-cards oldest-transformers offline package models trust generate train reference bench bench-batching bench-torch bench-stalls bench-training bench-qwen figures
.NOTPARALLEL:

demo: .venv/base
	.venv/bin/python -m jattn

test: lint contract other-cards $(if $(findstring torch,$(TEST_EXTRAS)),oldest-transformers reference) $(if $(filter Linux,$(shell uname)),offline)

lint: .venv/dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

contract: .venv/dev $(if $(findstring torch,$(TEST_EXTRAS)),activations.npz)
	.venv/bin/python $(PYTEST) -m 'not offline'

# A Hopper stands in for the cards with the oldest instructions and the least shared memory. A CPU takes a sample.
other-cards: .venv/dev
ifeq ($(CUDA),)
	.venv/bin/python $(PYTEST) --card A100 -k interpreter tests/softmax/test_attention_gradients.py
	.venv/bin/python $(PYTEST) --card A10 -k 'interpreter and not mamba2 and not heads_and_dims' tests/softmax/test_attention.py \
		tests/serving/test_latent_attention.py tests/serving/test_quantised_cache.py tests/linear/test_gated_gradients.py
else
	.venv/bin/python $(PYTEST) --card A100 -m 'not offline'
	.venv/bin/python $(PYTEST) --card A10 -m 'not offline'
endif

# The pinned huggingface-hub declares a plugin for pytest that the older one in front of it lacks.
oldest-transformers: .venv/dev .venv-transformers/installed
	PYTHONPATH=.venv-transformers .venv/bin/python $(PYTEST) -p no:huggingface_hub \
		tests/bridge/test_torch_models.py tests/bridge/test_torch_apply.py tests/bridge/test_torch_generate_batch.py \
		tests/bridge/test_torch_sparse_models.py

offline: .venv-oldest/plugin .venv-newest/plugin
	JAX_PLATFORMS=cpu .venv-oldest/bin/python $(PYTEST) tests/compile tests/project/test_package.py
	JAX_PLATFORMS=cpu .venv-newest/bin/python $(PYTEST) -m offline tests/compile

package: .venv/dev
	.venv/bin/python $(PYTEST) --thorough tests/project/test_installing.py

models: .venv/dev .venv-transformers/installed
	rm -f .venv-transformers/verdicts.json
	PYTHONPATH=.venv-transformers .venv/bin/python -m tests.support.sweep_models --results .venv-transformers/verdicts.json
	.venv/bin/python -m tests.support.sweep_models --results .venv-transformers/verdicts.json --page docs/transformers-models.md

# The largest arrays fit only if each test's memory goes back to the driver.
trust: .venv/dev
	.venv/bin/python $(PYTEST) $(AS_CARD) --trust tests/robustness/test_races_and_bounds.py
	XLA_PYTHON_CLIENT_ALLOCATOR=platform .venv/bin/python -m pytest --quiet $(AS_CARD) --trust -m trust tests/robustness/test_limits.py

reference: .venv/dev
	.venv/bin/pdoc --docformat google --no-show-source --output-directory build/reference jattn torch_bridge

generate: .venv/examples
	.venv/bin/python -m examples.generate

train: .venv/examples
	.venv/bin/python -m examples.train_hybrid

bench: .venv/base
	.venv/bin/python -m benchmarks

bench-batching: .venv/base
	.venv/bin/python -m benchmarks.batching

bench-torch: .venv/dev
	.venv/bin/python -m benchmarks.bridge

bench-stalls: .venv/dev
	.venv/bin/python -m benchmarks.stalls

bench-training: .venv/examples
	.venv/bin/python -m benchmarks.training

bench-qwen: .venv/dev
	.venv/bin/python -m benchmarks.qwen

figures: .venv/dev
	.venv/bin/python -m benchmarks.publish benchmarks/results/h200.json docs

# Without a network this fails, and the tests that read the file are skipped.
activations.npz: | .venv/dev
	-.venv/bin/python -m tests.support.record_activations $@

.venv/base: pyproject.toml constraints.txt
	$(VENV)
	$(INSTALL) jax==$(JAX) --editable '.$(if $(CUDA),[$(CUDA)])'
	touch $@

.venv/examples: .venv/base
	$(INSTALL) --editable '.[examples]'
	touch $@

.venv/dev: .venv/base
	$(INSTALL) --editable '.[$(TEST_EXTRAS)]'
	touch $@

# The oldest transformers and what it needs, in a folder that goes before the environment's own packages.
.venv-transformers/installed: | .venv/dev
	.venv/bin/uv pip install --quiet --python .venv/bin/python --target $(@D) 'transformers==$(OLDEST_TRANSFORMERS)' \
		"$$(grep ^numpy constraints.txt)"
	touch $@

# Compiling offline needs a CUDA plugin and ptxas, but none of CUDA's large libraries. Only the disassembler's file
# joins ptxas, since beside CUDA 12 JAX would take its folder for a toolkit.
.venv-oldest/plugin: PACKAGES := jax==$(OLDEST_JAX) jax-cuda12-plugin==$(OLDEST_JAX) nvidia-cuda-nvcc-cu12==12.9.*
.venv-newest/plugin: PACKAGES := jax==$(NEWEST_JAX) jax-cuda13-plugin==$(NEWEST_JAX) nvidia-cuda-nvcc==13.0.* nvidia-nvvm==13.0.*
.venv-oldest/plugin .venv-newest/plugin: pyproject.toml constraints.txt
	$(VENV)
	$(INSTALL) $(foreach package,$(PACKAGES),'$(package)') --editable '.[test]'
	$(INSTALL) --target $(@D)/disassembler nvidia-cuda-nvdisasm
	cp $(@D)/disassembler/nvidia/cu13/bin/nvdisasm $$(dirname $(@D)/lib/*/site-packages/nvidia/*/bin/ptxas)
	touch $@
