#!/usr/bin/env bash
# The whole-system tests of the client library, keys, rates and upgrades, on the verbs fabric.
# needs: qemu-system-x86 busybox-static cpio kmod iproute2 rdma-core ibverbs-providers jq

# Finds the test program, which `cargo test --workspace` has usually built already.
before_boot() {
    need_programs cargo jq
    local program
    program=$(cd "$root" && cargo test --workspace --no-run --message-format=json |
        jq -r 'select(.target.name == "system") | .executable // empty')
    cp "$program" "$work/system"
}

# shellcheck source=verbs-lib.sh
source "$(dirname "$0")/verbs-lib.sh"

cp "$RXE_OUT/system" "$work/"
for tests in library::{model,protection,one_sided}:: hosts::keys::{a_raw_address,a_tenants_key} \
    tenants::a_rate_{on_an_adapter,covers_what_peers_read_from_an_exposure} upgrade::upgrades_at_random; do
    step "$tests"
    MPXYD_BIN_DIR=$work "$work/system" "$tests" | tee "$work/tests.out"
    grep -qE '^test result: ok\. [1-9]' "$work/tests.out" || fail "no test ran"
done
step "a direct shared receive queue, as an ordinary user under 8 MiB"
MPXYD_BIN_DIR=$work says "test result: ok. 1 passed" "$(ordinary 8192 "$work/system")" long_and_short_sends_race
step "passed"
