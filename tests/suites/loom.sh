#!/usr/bin/env bash
# Searches the interleavings of the shared rings and their wake-ups deeper than `cargo test` does.
set -euo pipefail
cd "$(dirname "$0")/../.."
LOOM_MAX_PREEMPTIONS=${LOOM_MAX_PREEMPTIONS:-4} cargo test --locked -p mix-shm --test loom
