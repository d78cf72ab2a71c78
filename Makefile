PYTHON ?= python3
INSTALL = -m pip install --quiet --constraint requirements/constraints.txt

.PHONY: demo docs test test-slow test-devices test-gpu wheels test-frameworks lint bench

demo: .venv/.runnable
	.venv/bin/python examples/demo.py

PYTEST = .venv/bin/python -m pytest --numprocesses 2 --dist loadfile
test: .venv/.installed
	.venv/bin/python -m compileall -q src tests
	$(PYTEST) -m "not slow"

test-slow: .venv/.installed
	$(PYTEST) -m slow

ON_ACCELERATOR = tests/devices/test_accelerator.py tests/devices/test_transfers.py tests/devices/test_full_card.py
RECIPES = tests/devices/test_recipes_on_device.py
ON_DEVICE = -m pytest --dist loadfile -k "not example" $(ON_ACCELERATOR) \
	tests/live/saving/test_overlap.py tests/live/test_layouts.py \
	tests/live/gradients/test_layouts.py tests/live/pipelines/test_detach.py

# torchao has a folder of its own, since transformers and peft would import it in every other test.
test-devices: .venv/.installed
	.venv/bin/python $(INSTALL) --no-deps --upgrade --target .venv/torchao torchao==0.18.0
	PYTHONPATH=.venv/torchao .venv/bin/python -m pytest tests/devices $(addprefix --ignore=,$(ON_ACCELERATOR) $(RECIPES))
	TEST_DEVICE=sim .venv/bin/python $(ON_DEVICE) $(RECIPES) --no-skips --numprocesses 2

# This uses the machine's own torch. Where there is no network, bring build/wheels from `make wheels`.
# Ranks are forked, so an import that asks whether there is a GPU must not initialise CUDA.
TEST_DEVICE ?= cuda
GPU = TEST_DEVICE=$(TEST_DEVICE) PYTORCH_NVML_BASED_CUDA_CHECK=1 PYTHONPATH="$(CURDIR)/src:$(CURDIR)/build/gpu" $(PYTHON)
test-gpu:
	$(PYTHON) -m pip install --quiet --upgrade --target build/gpu --requirement requirements/gpu.txt \
		$(if $(wildcard build/wheels),--no-index --find-links build/wheels)
	$(GPU) $(ON_DEVICE) --no-skips --numprocesses 4
	$(GPU) -m benchmarks.card build/benchmark
	TEST_SHARED_CARD=nccl $(GPU) -m pytest --no-skips -k backend tests/devices/test_transfers.py

GPU_PYTHON ?= 3.12
wheels:
	$(PYTHON) -m pip download --quiet --dest build/wheels --requirement requirements/gpu.txt --only-binary :all: \
		--python-version $(GPU_PYTHON) $(foreach glibc,28 27 24 17,--platform manylinux_2_$(glibc)_x86_64)

PRETRAINING = .venv-frameworks/pretraining
LATEST = .venv-frameworks/latest
test-frameworks: $(PRETRAINING)/.installed $(LATEST)/.installed .venv-colossalai/.installed
	PATH="$(CURDIR)/.venv-frameworks/bin:$$PATH" python -m pytest --no-skips tests/frameworks
	PYTHONPATH="$(CURDIR)/$(PRETRAINING)" .venv-frameworks/bin/python -m pytest --no-skips tests/pretraining
	PYTHONPATH="$(CURDIR)/$(LATEST):$(CURDIR)/$(PRETRAINING)" .venv-frameworks/bin/python -m pytest --no-skips tests/latest
	PATH="$(CURDIR)/.venv-colossalai/bin:$$PATH" python -m pytest --no-skips tests/colossalai

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/.installed
	PATH="$(CURDIR)/.venv/bin:$$PATH" mkdocs build

bench: $(PRETRAINING)/.installed
	.venv-frameworks/bin/python $(INSTALL) matplotlib s3fs
	PATH="$(CURDIR)/.venv-frameworks/bin:$$PATH" python -m benchmarks

define environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) torch
endef

.venv/.runnable: pyproject.toml
	$(environment)
	$(@D)/bin/python $(INSTALL) --editable .
	touch $@

.venv/.installed: .venv/.runnable
	$(@D)/bin/python $(INSTALL) --editable '.[dev,s3]'
	touch $@

.venv-frameworks/.installed: pyproject.toml $(wildcard requirements/frameworks*)
	$(environment)
	$(@D)/bin/python $(INSTALL) --editable . --requirement requirements/frameworks.txt
	$(@D)/bin/python $(INSTALL) --no-deps --requirement requirements/frameworks-no-deps.txt
	DS_ACCELERATOR=cpu $(@D)/bin/python $(INSTALL) --no-build-isolation deepspeed==0.20.3
	touch $@

$(PRETRAINING)/.installed: .venv-frameworks/.installed requirements/pretraining-no-deps.txt
	.venv-frameworks/bin/python $(INSTALL) --no-deps --upgrade --target $(@D) --requirement $(lastword $^)
	touch $@

$(LATEST)/.installed: .venv-frameworks/.installed requirements/latest-no-deps.txt
	.venv-frameworks/bin/python $(INSTALL) --no-deps --no-compile --ignore-requires-python --upgrade --target $(@D) --requirement $(lastword $^)
	touch $@

.venv-colossalai/.installed: pyproject.toml $(wildcard requirements/colossalai*)
	$(environment)
	$(@D)/bin/python $(INSTALL) --editable . --requirement requirements/colossalai.txt
	$(@D)/bin/python $(INSTALL) --no-deps --requirement requirements/colossalai-no-deps.txt
	touch $@
