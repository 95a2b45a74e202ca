name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # Optional: the index of torch's CPU build, from PyTorch's install page. It saves several GB.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the last step installs from this clone by a git URL
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip # keeps the compiled llama.cpp
          cache-dependency-path: |
            pyproject.toml
            constraints.txt
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
