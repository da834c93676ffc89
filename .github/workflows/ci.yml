name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      # torch's build for the CPU, which is gigabytes smaller than the one for CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/onnx_aa
          key: models-${{ hashFiles('benchmarks/models/**', 'benchmarks/requirements.txt') }}
      - run: pip install nox && nox
