name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    container: golang:1.26-bookworm # Debian, as root, which .ci/servers needs
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # tests build the last release, and modules pin earlier commits
      - run: git config --global --add safe.directory '*' && apt-get update -q && apt-get install -qy bzip2
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
