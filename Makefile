PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
# Recording, the catalog, the lifecycle, each outcome of a call, and the release's guards.
QUICK := tests/library/test_record.py tests/library/test_batches.py tests/core/catalog \
	tests/core/effects tests/migrations/test_schema_file.py tests/release/test_surface.py \
	tests/dispatcher/attempts/test_outcomes.py
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin:/usr/sbin

.PHONY: demo test test-thorough test-quick test-deploy test-installs test-programs thorough-programs test-libraries lint chaos bench

demo: .venv/.product
	@scripts/need-programs postgres
	@$(BIN)/oncebox demo

test: VARIANTS = not thorough
test-thorough: VARIANTS = thorough
test-thorough: thorough-programs .venv/adk/.done .venv/crewai/.done
test test-thorough: test-programs test-libraries
	@scripts/need-programs postgres
	$(BIN)/pytest -n 4 --dist worksteal -m "$(VARIANTS)" --ignore tests/deploy --ignore tests/installs $(ARGS)

test-quick: .venv/.dev
	@scripts/need-programs postgres
	$(BIN)/pytest -n 3 --dist worksteal -k "not dramatiq" $(QUICK) $(ARGS)

test-deploy: .venv/.dev
	@scripts/need-programs postgres redis-server promtool
	@scripts/need-programs --conda helm etcd kube-apiserver docker-compose
	$(BIN)/pytest tests/deploy $(ARGS)

test-installs: .venv/.dev
	@scripts/need-programs postgres redis-server git
	$(BIN)/pytest tests/installs $(ARGS)

test-programs:
	@scripts/need-programs pgbouncer faketime tinyproxy redis-server promtool chromium postfix saslpasswd2 git caddy

thorough-programs:
	@scripts/need-programs glewlwyd

test-libraries: .venv/.dev .venv/apart/.done .venv/node/.done

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/.dev
	@scripts/need-programs postgres redis-server
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/.bench
	@scripts/need-programs postgres nginx wrk redis-server
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/uv:
	@PYTHON=$(PYTHON) scripts/make-venv .venv
	@$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/.product: pyproject.toml | $(BIN)/uv
	@echo "Installing Oncebox and its libraries into .venv"
	@$(INSTALL) --python .venv --editable .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/uv
	@echo "Installing Oncebox with its $* libraries into .venv"
	@$(INSTALL) --python .venv --editable '.[$*]'
	@touch $@

# Apart from the rest, since these need an older jsonschema-rs, Authlib and MCP SDK than Oncebox does.
.venv/apart/.done: | $(BIN)/uv
	@$(BIN)/uv venv --quiet --clear --python .venv .venv/apart
	@$(INSTALL) --python .venv/apart 'schemathesis>=4.32,<4.33' 'oidc-provider-mock==0.3.4' 'authlib<1.7' \
		mcp-server-sqlite 'mcp<2'
	@touch $@

# Each of these frameworks pins libraries that clash with Oncebox's, so it runs beside oncebox-slim.
.venv/adk/.done: FRAMEWORK = google-adk>=2
.venv/crewai/.done: FRAMEWORK = crewai>=1.15
.venv/adk/.done .venv/crewai/.done: packaging/slim/pyproject.toml | $(BIN)/uv
	@$(BIN)/uv venv --quiet --clear --python .venv $(@D)
	@$(BIN)/uv pip install --quiet --python $(@D) --editable packaging/slim '$(FRAMEWORK)'
	@touch $@

# The TypeScript example's libraries, and three of the protocol's reference servers.
.venv/node/.done: examples/typescript/package.json | $(BIN)/uv
	@scripts/need-programs npm
	@mkdir -p $(@D) && cp $< $(@D)
	@npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(@D) \
		@modelcontextprotocol/server-filesystem @modelcontextprotocol/server-memory \
		@modelcontextprotocol/server-everything
	@touch $@
