PYTHON ?= python3
BIN = .venv/bin
LOWEST = .venv/lowest
UV = VIRTUAL_ENV=$(LOWEST) $(LOWEST)/bin/uv pip

# A plain pip install cannot build learn2learn. $(1) is the pip to use.
define install_learn2learn
$(1) install --quiet --no-deps --use-pep517 --config-settings=--build-option=build_ext learn2learn==0.2.0
$(1) install --quiet gym==0.26.2 requests
endef

.PHONY: demo test test-installs test-gpu test-lowest lint reference

demo: .venv/.installed
	$(BIN)/fewvit demo --force

# Two processes share the files. Idle OpenMP threads must sleep, or they hold up the other.
test: .venv/.dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

# Installs the package as users do, plain and lite, and runs the main job in each.
test-installs: .venv/.dev
	$(BIN)/pytest tests/installs.py

test-gpu: .venv/.dev
	$(BIN)/pytest tests/test_gpu.py
	$(BIN)/python benchmarks/gpu.py

# The oldest version that pyproject.toml allows of each dependency, and test tools that fit those.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(UV) compile --no-deps --resolution lowest-direct pyproject.toml > $(LOWEST)/lowest.txt
	$(UV) install --constraint $(LOWEST)/lowest.txt --editable '.[dev]'
	$(call install_learn2learn,$(LOWEST)/bin/pip)
	OMP_WAIT_POLICY=passive $(LOWEST)/bin/pytest --numprocesses 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.installed
	$(BIN)/python docs/reference.py > docs/reference.md

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(call install_learn2learn,$(BIN)/pip)
	touch $@
