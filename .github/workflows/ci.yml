name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # One check installs from this clone's git URL.
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # For Bazel.
        with:
          init-shell: none
      # The checks make several environments, each with its own TensorFlow.
      - name: Free disk space
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # As root, since Ray's tests make a network namespace.
      - name: Run every check
        run: |
          sudo git config --system --add safe.directory '*'
          sudo env "PATH=$PATH" CI=true bash .ci/run
