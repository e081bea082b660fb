# Adds a CPU version of every Keras model to a release when it is published.
name: Convert release models

on:
  release:
    types: [published]

permissions:
  contents: write

jobs:
  convert:
    runs-on: ubuntu-latest
    env:
      TAG: ${{ github.event.release.tag_name }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - run: gh release download "$TAG" --pattern '*.h5' --dir models
      # A checkout of cudnn-convert, here a submodule. OWNER/REPOSITORY@COMMIT does as well.
      - uses: ./tools/cudnn-convert
        with:
          source: models
          out-dir: cpu
          to: keras
      - run: gh release upload "$TAG" cpu/*.keras cudnn-convert.jsonl
