BIN := .venv/bin
PYTEST := scripts/sealed $(BIN)/pytest -n 2

.PHONY: sweep test quick lint test-seatbelt test-llama constraints system

sweep: .venv/installed system
	$(BIN)/orchestrate sweep configs/models.yaml

test: lint system
	scripts/fetch-wheels
	scripts/with-docker $(PYTEST) -m "not alone"
	scripts/with-docker $(PYTEST) -m alone -n 0

quick: lint system
	$(PYTEST) -m "not slow and not docker"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-seatbelt: .venv/installed-dev
	$(PYTEST) -m "not docker" tests/sandboxes tests/probes

test-llama: .venv/installed-dev system
	scripts/fetch-llama
	$(PYTEST) tests/end_to_end/test_real_model.py

constraints: .venv/installed-dev
	$(BIN)/pip install --quiet uv
	echo '# Every version that `make` installs. `make constraints` writes this file.' > constraints.txt
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra dev pyproject.toml >> constraints.txt

system:
	@scripts/setup system

.venv/installed: pyproject.toml constraints.txt
	@scripts/setup python .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	@scripts/setup python '.[dev]'
	@touch .venv/installed $@
