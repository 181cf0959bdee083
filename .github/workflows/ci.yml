# Runs .ci/run on the system that it is written for: Debian 12, with the CUDA toolkit and no GPU.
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
  ci:
    runs-on: ubuntu-latest
    container:
      image: debian:12
      options: --init # some tests wait for killed processes to be reaped
    timeout-minutes: 60
    env:
      CUDA_HOME: /usr/local/cuda
    steps:
      - name: Install what the actions need
        run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates git python3 python3-pip
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - name: Install the CUDA toolkit
        run: |
          micromamba create -y -p "$CUDA_HOME" -c conda-forge cuda-version=13.0 cuda-nvcc-impl cuda-cudart-dev \
            cuda-cudart-static cuda-nvtx-dev libcublas-dev
      - name: Build, lint and test
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          .ci/run
      - name: Keep the logs of a failure
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: test-logs
          path: build/test-logs
