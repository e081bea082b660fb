# Fails a pull request that adds a model which needs a GPU.
name: Models run on a CPU

on:
  pull_request:
    paths: ["models/**"]

permissions:
  contents: read

env:
  # Where pip finds cudnn-convert: a checkout such as this submodule, or git+URL@COMMIT.
  CUDNN_CONVERT_SOURCE: ./tools/cudnn-convert

jobs:
  inspect:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
          submodules: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install "$CUDNN_CONVERT_SOURCE"
      - name: Inspect
        run: cudnn-convert inspect models/* --fail-on-cudnn
