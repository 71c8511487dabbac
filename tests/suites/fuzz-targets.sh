#!/usr/bin/env bash
# Keeps the fuzz targets, which are outside the workspace, compiling and clean. fuzz/run runs them.
# needs: g++
set -euo pipefail
cp Cargo.lock fuzz/
cargo fmt --manifest-path fuzz/Cargo.toml --check
cargo clippy --quiet --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
echo "ok: the fuzz targets build"
