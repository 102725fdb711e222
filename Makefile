PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin:/usr/sbin

.PHONY: demo test lint bench

demo: .venv/.product
	@scripts/need-programs postgres
	@$(BIN)/oncebox demo

test: .venv/.dev .venv/schemathesis/bin/schemathesis
	@scripts/need-programs postgres pgbouncer faketime tinyproxy
	$(BIN)/pytest -n 3 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	@scripts/need-programs postgres nginx wrk
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@PYTHON=$(PYTHON) scripts/make-venv .venv

.venv/.product: pyproject.toml | $(BIN)/pip
	@echo "Installing Oncebox and its libraries into .venv"
	@$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/pip
	@echo "Installing Oncebox with its $* libraries into .venv"
	@$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@

# Apart from the rest, since it pins an older jsonschema-rs than Oncebox needs.
.venv/schemathesis/bin/schemathesis: | $(BIN)/pip
	@PYTHON=$(PYTHON) scripts/make-venv .venv/schemathesis
	@.venv/schemathesis/bin/pip install --quiet 'schemathesis>=4.32,<4.33'
