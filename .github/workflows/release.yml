# Builds what `cargo xtask dist` makes on each system, and for a tag drafts a release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x86_64, runner: ubuntu-24.04, wheels: x86_64 }
          - { name: linux-aarch64, runner: ubuntu-24.04-arm, wheels: aarch64 }
          - { name: macos-aarch64, runner: macos-15, wheels: aarch64 }
          - { name: windows-x86_64, runner: windows-2025, wheels: x86_64 }
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    env:
      NAME: tenfuse-${{ matrix.name }}
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo xtask dist --wheels ${{ matrix.wheels }}
      - run: target/dist/tenfuse check examples/encoder.tfir
      - name: Pack
        run: |
          mkdir out
          mv target/dist/*.whl out
          # Every system makes the same source package, so one is kept.
          if [ "$NAME" = tenfuse-linux-x86_64 ]; then mv target/dist/*.tar.gz out; else rm target/dist/*.tar.gz; fi
          mv target/dist "$NAME"
          tar -czf "out/$NAME.tar.gz" "$NAME"
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.name }}
          path: out
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          path: out
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes out/*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
