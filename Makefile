# Each target sets up what it needs, and can be run again and again.
PYTHON ?= $(shell for p in python3.11 python3.12 python3; do $$p -c '' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin

.PHONY: demo test test-nemo lint

demo: .venv/.installed
	$(BIN)/llama31-bench train demo output_dir=results/demo-$$(date +%Y%m%d-%H%M%S)

# `make test SLOW=1` adds the tests that take minutes or download a model.
test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal $(if $(SLOW),,-m "not slow") $(PYTEST_ARGS)

test-nemo: .venv-nemo/.installed
	.venv-nemo/bin/pytest -n 2 --dist worksteal tests/on_nemo $(PYTEST_ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck .ci/run $(wildcard run.sub scripts/*.sh benchmarks/*.sh tests/support/*.sh)

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch .venv/.installed $@

.venv-nemo/.installed: pyproject.toml constraints-nemo.txt
	$(PYTHON) -m venv .venv-nemo
	.venv-nemo/bin/pip install --quiet -c constraints-nemo.txt -e ".[nemo]" hypothesis pytest pytest-xdist
	.venv-nemo/bin/pip install --quiet -c constraints.txt --upgrade --target .venv-nemo/emulation transformer_engine
	touch $@
