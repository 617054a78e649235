# The tests of the sources. None of these workflows has run on GitHub yet.
name: Test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 90
    steps:
      # Without git, the next step would fetch the files and no history, which the tests read.
      - run: apt-get update -qq && apt-get install -qq -y git
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - uses: ./.github/actions/debian
      - run: .ci/run

  macos:
    runs-on: macos-14
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - run: brew install cmocka json-c libomp xxhash
      - name: Build the library, the command and the plug-in
        run: |
          cmake -S . -B build -DOpenMP_ROOT="$(brew --prefix libomp)"
          cmake --build build --parallel 3
      - run: build/moekit bench --preset qwen3-30b-a3b --verify
