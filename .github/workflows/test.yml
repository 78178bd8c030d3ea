name: Test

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
        os: [ubuntu-latest, windows-latest, macos-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install, with a torch that has no CUDA to fill the runner's disk
        run: |
          python -m pip install uv
          uv pip install --system --torch-backend cpu -c constraints.txt -e ".[dev]"
      - name: Lint and check types
        if: runner.os == 'Linux' && matrix.python == '3.11'
        run: pre-commit run --all-files --show-diff-on-failure
      - name: Build the manual, and fail on a broken link
        if: runner.os == 'Linux' && matrix.python == '3.11'
        run: mkdocs build --strict
      - run: python -m pytest
      - run: python -m pytest -m slow

  lower-bounds:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the oldest dependencies that pyproject.toml allows, with any test tools that fit them
        run: |
          python -m pip install uv
          uv pip compile pyproject.toml --resolution lowest-direct --no-deps --output-file lowest.txt
          uv pip install --system --torch-backend cpu -c lowest.txt -e ".[dev]"
      - run: python -m pytest
