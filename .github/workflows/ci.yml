name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # a CUDA build of torch would fill the disk twice

  # A wheel works with one version of torch, which its artifact's name gives.
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
        torch: ["2.11.0", "2.13.0", "2.14.1"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --no-cache-dir torch==${{ matrix.torch }} "setuptools>=77" ninja build numpy
      - name: Build an sdist, and a wheel from it
        run: python -m build --no-isolation
      - name: Run the wheel outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          pip install "$GITHUB_WORKSPACE"/dist/*.whl
          python -m torch_foreach
          python "$GITHUB_WORKSPACE/examples/transformer.py"
      - uses: actions/upload-artifact@v4
        with:
          name: torch-${{ matrix.torch }}-${{ matrix.os }}
          path: dist/
