#!/usr/bin/env bash
# Every declaration of verbs-sys, against the system's header and library.
# needs: libibverbs-dev librdmacm-dev
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"

need_programs cargo gcc
[ -f /usr/include/rdma/rdma_cma.h ] || skip "it needs libibverbs-dev and librdmacm-dev"
cd "$root"
cargo test -p verbs-sys --features load --lib -- --ignored | tee "$work/tests.out"
grep -q '^test result: ok\. 2 passed' "$work/tests.out" || fail "not both tests ran"
step "passed"
