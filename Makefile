PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: demo test docs bench

demo: .venv/.demo
	$(BIN)/torchlogit demo

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

docs: .venv/.dev
	$(BIN)/zensical build --clean --strict

# These two settings hold OpenBLAS to older kernels, which would slow the peers.
bench: .venv/.bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

bench-%: .venv/.bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.$* $(ARGS)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

$(BIN)/python: | $(UV)
	$(UV) venv --quiet --allow-existing .venv

.venv/.demo: pyproject.toml | $(BIN)/python $(UV)
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.demo
	$(UV) pip install --quiet --compile-bytecode --python .venv --group $*
	touch $@
