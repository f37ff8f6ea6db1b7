PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint docs clean

demo: .venv/.installed
	$(BIN)/cute demo

test: .venv/.installed-test
	@# Many tests start a process, which may not be allowed to keep its bytecode.
	$(BIN)/python -m compileall -q cute cute/dialects/ cute/export/ cute/runtime/
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m "not slow"

test-slow: .venv/.installed-test-slow
	@# pytest exits with 5 if it selects no test.
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m slow || [ $$? -eq 5 ]

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p cute
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/sphinx-build -q -E -W --keep-going docs docs/_build

clean:
	rm -rf .venv build dist docs/_build opencute.egg-info

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-%: .venv/.installed
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
