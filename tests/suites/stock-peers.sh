#!/usr/bin/env bash
# mpxyd against Debian's stock SCM and UCM providers on Soft-RoCE, in both directions: private
# data, a user reject, no listener, send, write, write with immediate, read, and a disconnect by
# either side. tests/vm/our-peer.rs describes the exchange.
# needs: libdapl-dev libdapl2 libibverbs-dev qemu-system-x86 busybox-static cpio kmod iproute2 rdma-core ibverbs-providers
# shellcheck source=tests/suites/lib.sh
source "$(dirname "$0")/lib.sh"

if [ $# -eq 0 ]; then
    need_programs cc qemu-system-x86_64
    [ -f /usr/include/dat2/udat.h ] || skip "it needs libdapl-dev"
    compile=(cc -O1 -Wall -Wextra -Werror)
    "${compile[@]}" -o "$work/stock-peer" "$root/tests/vm/stock-peer.c" -ldat2
    "${compile[@]}" -shared -fPIC -o "$work/ucm-shim.so" "$root/tests/vm/ucm-shim.c" \
        -ldl -Wl,--no-as-needed -libverbs
    for cm in scm ucm; do
        echo "$cm u2.0 nonthreadsafe default libdaplo$cm.so.2 dapl.2.0 \"rxe0 1\" \"\""
    done >"$work/dat.conf"
    "$root/tests/vm/rxe-vm" "$(printf '%q ' env "MPXYD_BIN_DIR=$bin_dir" "$0" "$work")"
    exit
fi

# From here on, in the virtual machine.
built=$1
host=192.0.2.1
MPXYD_TEST_FABRIC=verbs MPXYD_TEST_IP=$host start_daemon daemon allow_scm=1
MPXYD_SOCKET=$(socket_of daemon)
export MPXYD_SOCKET DAT_OVERRIDE=$built/dat.conf

# play WHO NAME CM SERVICE [ADDRESS]: starts our end or the stock one.
play() {
    local command=("$bin_dir/examples/our-peer")
    if [ "$1" = stock ]; then
        command=("$built/stock-peer")
        [ "$3" = scm ] || command=(env "LD_PRELOAD=$built/ucm-shim.so" "${command[@]}")
    fi
    spawn "$2" "${command[@]}" "${@:3}"
}

service=20000
for cm in scm ucm; do
    for pair in "stock ours" "ours stock"; do
        read -r listener caller <<<"$pair"
        step "$cm: $caller connects to $listener"
        service=$((service + 10))
        play "$listener" listener "$cm" "$service"
        wait_for_text listener "listening at"
        address=$host
        [ "$cm" = scm ] || address=$(sed -n 's/^listening at //p' "$work/listener.log")
        play "$caller" caller "$cm" "$service" "$address"
        for name in caller listener; do
            reap "$name" || fail "$cm, $caller to $listener: the $name"
            grep -qx passed "$work/$name.log" || fail "the $name stopped early"
        done
    done
done

[ "$(counter_of daemon cm_established)" = 8 ] || fail "the daemon did not make 8 connections"
[ "$(counter_of daemon cm_malformed)" = 0 ] || fail "the daemon did not understand a message"
step passed
