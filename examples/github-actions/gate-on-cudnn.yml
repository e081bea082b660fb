# Fails a pull request that adds a model which needs a GPU.
name: Models run on a CPU

on:
  pull_request:
    paths: ["models/**"]

permissions:
  contents: read

jobs:
  inspect:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
          submodules: true
      # A checkout of cudnn-convert, here a submodule. OWNER/REPOSITORY@COMMIT does as well.
      - uses: ./tools/cudnn-convert
        with:
          source: models
