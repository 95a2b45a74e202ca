PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: serve test lint types gpu-report

serve: .venv/.serve
	$(BIN)/logprobe serve $(ARGS)

# Two processes of one thread each, since most tests cannot use a second core.
test: .venv/.dev
	tools/install_programs
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/.dev types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

# mypy cannot follow setuptools' folder mapping, so it is shown the installed layout as symlinks.
types: .venv/.dev
	tools/uninstalled $(BIN)/mypy

# No venv, so that it runs on a GPU machine with the torch that is there.
gpu-report:
	tools/uninstalled $(PYTHON) benchmarks/gpu_report.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[torch]'
	touch $@

# These options shorten the compilation of llama.cpp.
.venv/.dev: export CMAKE_ARGS ?= -DLLAVA_BUILD=OFF
.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[torch,llamacpp,embeddings,ray,dev]'
	touch $@ .venv/.serve
