# Tests, builds and checks the packages on each platform. A tag also drafts a release with them.
name: Release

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
  package:
    strategy:
      fail-fast: false
      matrix:
        # The check of the static binary needs user namespaces, which Ubuntu 24.04 restricts.
        include:
          - { os: ubuntu-22.04, platform: x86_64-linux }
          - { os: ubuntu-22.04-arm, platform: aarch64-linux }
          - { os: macos-latest, platform: aarch64-macos }
          - { os: windows-latest, platform: x86_64-windows }
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - name: Keep line ends as they are committed
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: dtolnay/rust-toolchain@stable
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: grep -xF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Test
        run: cargo test --locked

      - name: Build the manylinux wheel and the static binary
        if: runner.os == 'Linux'
        run: packaging/build
      - name: Build the wheel
        if: runner.os != 'Linux'
        uses: PyO3/maturin-action@v1
        with:
          args: --locked --release --out dist
      - name: Build the binary
        if: runner.os != 'Linux'
        env:
          PLATFORM: ${{ matrix.platform }}
          PROGRAM: ${{ runner.os == 'Windows' && 'weigh.exe' || 'weigh' }}
          # On Windows it then needs no Visual C++ runtime.
          RUSTFLAGS: ${{ runner.os == 'Windows' && '-C target-feature=+crt-static' || '' }}
        run: |
          cargo build --locked --release -p weighbridge-cli
          tar -czf "dist/weigh-$PLATFORM.tar.gz" LICENSE-APACHE LICENSE-MIT -C target/release "$PROGRAM"

      - name: Run the packages in empty environments
        run: python packaging/check.py wheel binary
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: package
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *.whl *.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
