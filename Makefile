PYTHON ?= python3
INSTALL = -m pip install --quiet --constraint requirements/constraints.txt

.PHONY: demo test test-frameworks lint bench

demo: .venv/.installed
	.venv/bin/python examples/demo.py

test: .venv/.installed
	.venv/bin/python -m pytest --numprocesses 2 --dist loadfile

test-frameworks: .venv-frameworks/.installed .venv-colossalai/.installed
	PATH="$(CURDIR)/.venv-frameworks/bin:$$PATH" python -m pytest --no-skips tests/frameworks
	PATH="$(CURDIR)/.venv-colossalai/bin:$$PATH" python -m pytest --no-skips tests/colossalai

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv-frameworks/.installed
	.venv-frameworks/bin/python $(INSTALL) matplotlib
	PATH="$(CURDIR)/.venv-frameworks/bin:$$PATH" python -m benchmarks

define environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) torch
endef

.venv/.installed: pyproject.toml
	$(environment)
	$(@D)/bin/python $(INSTALL) --editable '.[dev,s3]'
	touch $@

.venv-frameworks/.installed: pyproject.toml $(wildcard requirements/frameworks*)
	$(environment)
	$(@D)/bin/python $(INSTALL) --editable . --requirement requirements/frameworks.txt
	$(@D)/bin/python $(INSTALL) --no-deps --requirement requirements/frameworks-no-deps.txt
	DS_ACCELERATOR=cpu $(@D)/bin/python $(INSTALL) --no-build-isolation deepspeed==0.20.3
	touch $@

.venv-colossalai/.installed: pyproject.toml $(wildcard requirements/colossalai*)
	$(environment)
	$(@D)/bin/python $(INSTALL) --editable . --requirement requirements/colossalai.txt
	$(@D)/bin/python $(INSTALL) --no-deps --requirement requirements/colossalai-no-deps.txt
	touch $@
