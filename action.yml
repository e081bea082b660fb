name: cudnn-convert
description: Convert recurrent networks that were trained with cuDNN, or check that none needs a GPU

inputs:
  source:
    description: Files and folders, one on each line
    required: true
  out-dir:
    description: Where the converted models go. Without it, the step only fails if a model needs a GPU
    default: ""
  to:
    description: The target format. Without it, each model stays in its own
    default: ""
  options:
    description: Further options of the command, divided by spaces, such as --set forget_bias=0
    default: ""
  extras:
    description: What to install besides, such as torch or torch,tensorflow
    default: ""
  report:
    description: The file that takes one JSON report for each source
    default: cudnn-convert.jsonl

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false
    - name: Install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/cudnn-convert"
        "$RUNNER_TEMP/cudnn-convert/bin/pip" install -q "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"
    - name: Convert and check
      shell: bash
      env:
        SOURCE: ${{ inputs.source }}
        OUT_DIR: ${{ inputs.out-dir }}
        TO: ${{ inputs.to }}
        OPTIONS: ${{ inputs.options }}
        REPORT: ${{ inputs.report }}
      run: |
        sources=()
        while IFS= read -r line; do [ -z "$line" ] || sources+=("$line"); done <<< "$SOURCE"
        read -r -d '' -a options <<< "$OPTIONS" || true
        if [ -n "$OUT_DIR" ]; then
          job=(convert --strict --out-dir "$OUT_DIR" ${TO:+--to "$TO"})
        else
          job=(inspect --fail-on-cudnn)
        fi
        "$RUNNER_TEMP/cudnn-convert/bin/cudnn-convert" "${job[@]}" "${options[@]}" --json -- "${sources[@]}" > "$REPORT"
