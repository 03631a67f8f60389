PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 2

.PHONY: demo test test-slow coverage lint docs benchmark

demo: .venv/base
	$(BIN)/cobaya-run yaml/quickstart.yaml --force
	$(BIN)/heft compare chains/quickstart --truth -o chains/quickstart.png

test: .venv/test .venv/sbi
	$(PYTEST) --dist loadfile

test-slow: .venv/test .venv/sbi .venv/train .venv/mpi
	$(PYTEST) --dist worksteal -m slow

coverage: .venv/train
	PYTEST_ADDOPTS='--cov=heft_likelihoods --cov-fail-under=90' $(MAKE) test

lint: .venv/lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/docs
	$(BIN)/mkdocs build --strict

benchmark: .venv/test .venv/sbi
	$(BIN)/python benchmarks/speed.py

# Each file in .venv marks one of the project's extras as installed.
.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/test .venv/train .venv/sbi .venv/mpi .venv/lint .venv/docs: .venv/base
	$(BIN)/python -m pip install --quiet --editable '.[$(@F)]'
	touch $@
