# Each target but gpu-check makes its own environment, with the versions in constraints.txt.
PYTHON ?= python3
# Tiny models gain nothing from threads, so the tests take one process for each core.
PYTEST = OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses logical --maxprocesses 4

.PHONY: demo test test-quick lint test-oldest gpu-check

demo: .venv-demo/ready
	.venv-demo/bin/softcot demo $(ARGS)

test: .venv/ready
	$(PYTEST) $(ARGS)

test-quick: .venv/ready
	$(PYTEST) -m 'not slow and not real' $(ARGS)

# This one runs in your own environment, whose torch suits your GPU. It needs pytest there.
gpu-check:
	PYTHONPATH=$(CURDIR) $(PYTHON) benchmarks/gpu.py $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The core tests on the oldest transformers that we support, which is put ahead of the environment's own.
test-oldest: .venv/ready
	.venv/bin/pip install --quiet --upgrade --target .venv/oldest 'transformers==5.17.*'
	PYTHONPATH=$(CURDIR)/.venv/oldest .venv/bin/python -c 'import transformers; assert transformers.__version__.startswith("5.17.")'
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTEST) -m 'not slow and not real' $(ARGS)

.venv/ready: EXTRAS = [dev]
.venv/ready .venv-demo/ready: setup.cfg constraints.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable '.$(EXTRAS)'
	touch $@
