PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

.PHONY: demo test lint gpu

demo: $(READY)
	$(BIN)/torchprior compare

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadgroup

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: $(READY)
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA device.')"
	$(BIN)/pytest -q tests/kernels tests/loops/test_parameters.py tests/test_cuda.py
	$(BIN)/python scripts/benchmarks/speed.py --device cuda
	TORCHPRIOR_BACKEND=triton $(BIN)/python scripts/benchmarks/speed.py --device cuda
	TORCHPRIOR_BACKEND=triton $(BIN)/python scripts/benchmarks/startup.py --device cuda

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[vision,dev]"
	touch $@
