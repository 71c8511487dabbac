#!/usr/bin/env bash
# The verbs fabric on Soft-RoCE: conformance, and files between two daemons, as root and as an
# ordinary user under the usual 8 MiB memlock limit.
# needs: qemu-system-x86 busybox-static cpio kmod iproute2 rdma-core ibverbs-providers
# shellcheck source=verbs-lib.sh
source "$(dirname "$0")/verbs-lib.sh"

# transfers BYTES...: each size, with each kind of memory on each side.
transfers() {
    local size from to
    for size; do
        for from in shared ordinary; do
            for to in shared ordinary; do
                transfer a b "$(random_file "$size")" "$from" "$to"
            done
        done
        step "$size bytes arrived, four ways"
    done
}

step "conformance, as root"
start_self_test
finish_self_test 0
step "conformance, as an ordinary user and without inline data"
mpxyd=$(ordinary 8192 "$mpxyd") start_self_test --set mcm_ib_inline=0
finish_self_test 0

step "files, as root, with a key"
"$mpxyd" keygen "$work/key"
start_daemon a "key_file=$work/key"
start_daemon b "key_file=$work/key"
transfers 0 $((32 << 20))
stop_cleanly a b

step "files, as an ordinary user under 8 MiB"
as_root=$mpxyd
mpxyd=$(ordinary 8192 "$as_root")
start_daemon a
start_daemon b
transfers 1 $((32 << 20))
says "the daemon may lock 8192 KiB" "$mpxyd" doctor -O /dev/null --socket "$(socket_of a)"
stop_cleanly a b

step "files, with mcm_ib_inline 0"
start_daemon a mcm_ib_inline=0
start_daemon b mcm_ib_inline=0
transfers 1000003

step "too little locked memory is named, and harms no later client"
mpxyd=$(ordinary 1024 "$as_root")
start_daemon tight
refuses "memlock limit is 1024 KiB" \
    "$mpxyd" recv --socket "$(socket_of tight)" --service 1 --memory shared "$work/never"
grep -q "needs [0-9]* KiB more.*ulimit -l" "$work/said.log" || fail "no need, or no fix"
transfer tight b "$(random_file 1000003)" ordinary
stop_cleanly a b tight
step "passed"
