PYTHON ?= python3
BIN := .venv/bin
# The ends of the ranges in pyproject.toml, and the tests to run at each.
NEWEST_PYTHON ?= python3.14
OLDEST_TVM_FFI := 0.1.11
WITHOUT_TORCH := tests/compiler/test_calls.py tests/compiler/test_definitions.py \
	tests/compiler/test_control_flow.py tests/dialects/test_host_function.py
THROUGH_TVM_FFI := tests/dialects/test_host_function.py tests/export/test_variants.py \
	tests/runtime/test_frameworks.py tests/runtime/test_unloading.py

.PHONY: demo test test-slow test-newest test-oldest lint docs clean

demo: .venv/.installed
	$(BIN)/cute demo

test: .venv/.installed-test
	@# Many tests start a process, which may not be allowed to keep its bytecode.
	$(BIN)/python -m compileall -q cute cute/dialects/ cute/export/ cute/runtime/
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m "not slow"

test-slow: .venv/.installed-test-slow
	@# pytest exits with 5 if it selects no test.
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m slow || [ $$? -eq 5 ]

test-newest:
	$(NEWEST_PYTHON) -m venv build/newest
	build/newest/bin/pip install -q --upgrade -e . numpy pytest
	build/newest/bin/python -m pytest -q -m "not slow" $(WITHOUT_TORCH)

test-oldest: .venv/.installed-test
	$(BIN)/pip install -q --upgrade --no-deps --target build/oldest apache-tvm-ffi==$(OLDEST_TVM_FFI)
	PYTHONPATH=$(CURDIR)/build/oldest $(BIN)/python -m pytest -q -m "not slow" $(THROUGH_TVM_FFI)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p cute -m tests.typed_program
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
