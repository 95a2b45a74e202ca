PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint types

serve: .venv/.serve
	$(BIN)/logprobe serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

# mypy cannot follow setuptools' folder mapping, so it is shown the installed layout as symlinks.
types: .venv/.dev
	tools/uninstalled $(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[torch]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(BIN)/pip install --quiet -c constraints.txt -e '.[torch,llamacpp,ray,dev]'
	touch $@ .venv/.serve
