# Adds a CPU version of every Keras model to a release when it is published.
name: Convert release models

on:
  release:
    types: [published]

permissions:
  contents: write

env:
  # Where pip finds cudnn-convert: a checkout such as this submodule, or git+URL@COMMIT.
  CUDNN_CONVERT_SOURCE: ./tools/cudnn-convert

jobs:
  convert:
    runs-on: ubuntu-latest
    env:
      TAG: ${{ github.event.release.tag_name }}
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install "$CUDNN_CONVERT_SOURCE"
      - name: Download the models
        run: gh release download "$TAG" --pattern '*.h5' --dir models
        env:
          GH_TOKEN: ${{ github.token }}
      # --strict fails the job rather than publish anything that rests on an assumption.
      - name: Convert
        run: cudnn-convert convert models/*.h5 --out-dir cpu --to keras --jobs 2 --strict --json > report.jsonl
      - name: Upload
        run: gh release upload "$TAG" cpu/*.keras report.jsonl
        env:
          GH_TOKEN: ${{ github.token }}
