# Builds every package, and runs each wheel on the system that it is for.
name: Packages
on:
  push:
    branches: [main]
  workflow_dispatch:
  workflow_call:
permissions:
  contents: read

jobs:
  linux-and-windows:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 90
    steps:
      - run: apt-get update -qq && apt-get install -qq -y git
      - uses: actions/checkout@v6
      - uses: ./.github/actions/debian
      - run: make dist windows-wheel
      - run: make test-dist
      - uses: actions/upload-artifact@v6
        with:
          name: packages-linux-and-windows
          path: dist
          if-no-files-found: error

  macos:
    runs-on: macos-14
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - run: brew install json-c libomp xxhash
      - run: make dist-macos
      - uses: actions/upload-artifact@v6
        with:
          name: packages-macos
          path: dist
          if-no-files-found: error

  run:
    needs: [linux-and-windows, macos]
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-22.04, ubuntu-24.04-arm, windows-2025, macos-14]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v7
        with:
          pattern: packages-*
          merge-multiple: true
          path: dist
      - run: python -m pip install numpy
      - run: python -m pip install --no-index --no-deps --only-binary moekit --find-links dist moekit
      - run: python tests/dist/check_wheel.py
