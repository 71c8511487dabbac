#!/usr/bin/env bash
# The licences and sources of every dependency, and the crates that the build must do without.
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"

need_programs cargo cargo-deny
cd "$root"
cargo deny --workspace --locked check licenses bans sources
step "passed"
