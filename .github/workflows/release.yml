# Builds and tests a wheel for each Python on x86-64 and Arm. A tag also gets a draft release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    container: almalinux:8 # glibc 2.28, as PyTorch's own wheels need
    timeout-minutes: 180
    env:
      PYTHON: python3.12 # for the scripts; uv fetches the wheel's own
      UV_TORCH_BACKEND: cpu
    steps:
      - run: dnf install --assumeyes gcc-toolset-13-gcc-c++ git python3.12 python3.12-devel
      - uses: actions/checkout@v4
      - name: Build the wheel, and test it with each torch
        shell: bash
        run: |
          source /opt/rh/gcc-toolset-13/enable
          scripts/wheel --python ${{ matrix.python }}
          scripts/matrix -v -k py${{ matrix.python }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag dist/*
        env:
          GH_TOKEN: ${{ github.token }}
