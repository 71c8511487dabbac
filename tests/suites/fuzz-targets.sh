#!/usr/bin/env bash
# Runs each fuzz target for a few seconds from its seed corpus. They are outside the workspace, so
# this also formats and lints them, in the same build.
# needs: g++ perl
set -euo pipefail
cp Cargo.lock fuzz/
cargo fmt --manifest-path fuzz/Cargo.toml --check
FUZZ_SEED=1 FUZZ_PROFILE=dev RUSTC_WORKSPACE_WRAPPER=clippy-driver fuzz/run 2
