#!/usr/bin/env bash
# The verbs fabric with the habits and limits of real adapters added to Soft-RoCE, by
# tests/vm/adapter-profile.c: the self-test, and files in both kinds of memory.
# needs: gcc libibverbs-dev qemu-system-x86 busybox-static cpio kmod iproute2 rdma-core ibverbs-providers jq

before_boot() { build_profiles; }

# shellcheck source=verbs-lib.sh
source "$(dirname "$0")/verbs-lib.sh"

file=$(random_file 300007)

# transfers: between the daemons a and b, which it then stops. The file's end and the tools' own
# messages are small enough to be sent inline, and to arrive in a completion.
transfers() {
    transfer a b "$file" shared
    transfer a b "$file" ordinary
    stop_cleanly a b
}

# logged NAME TEXT
logged() { grep -qF -- "$2" "$work/$1.log" || fail "no '$2' from $1"; }

# check PROFILE SKIPPED FINDING [KEY=VALUE]...: the self-test runs beside the transfers.
check() {
    local mpxyd
    mpxyd=$(with_profile "$1")
    step "$1"
    start_self_test
    start_daemon a "${@:4}"
    start_daemon b "${@:4}"
    transfers
    finish_self_test "$2"
    logged self-test "$3"
}

check mlx5 0 "256 bytes inline, atomics: yes, data in order: yes"
logged a "512 sends pin"
most=$(sed -n 's/^adapter: .* pin \([0-9]*\) KiB$/\1/p' "$work"/[ab].log | sort -n | tail -n 1)
[ "$most" -le 320 ] || fail "a queue pair pins $most KiB"

check ib-vf 0 "InfiniBand, MTU 4096, P_Key 0x8012, GRH required: yes" \
    pkey=0x8034 service_level=3 traffic_class=96
paths=$(grep -h '^adapter: .* sends with' "$work"/[ab].log | sort -u)
[ "$paths" = "$(printf 'adapter: %s sends with P_Key 0x8034, level 3, class 96\n' RC UD)" ] ||
    fail "the settings did not reach every path: $paths"

check hns 0 "32 bytes inline, atomics: yes, data in order: no"
check bnxt_re 0 "96 bytes inline"
check irdma 4 "96 bytes inline, atomics: no"

step "mana has no datagrams, so fabric auto takes tcp and says why"
mana=$(with_profile mana)
mpxyd=$mana start_daemon a fabric=auto
mpxyd=$mana start_daemon b fabric=auto
[ "$(status_of a | jq -r .fabric)" = tcp ] || fail "auto did not choose tcp"
logged a "rxe0: cannot create a datagram (UD) queue pair"
transfers
refuses "no RDMA port to run it on" "$mana" "${doctor[@]}" --self-test

step "so it does without the library, the provider or the partition"
# shellcheck disable=SC2016
hiding=(unshare --mount sh -c 'mount --bind "$1" "$2" && shift 2 && exec "$@"' -)
library=$(realpath /usr/lib/*/libibverbs.so.1)
mkdir "$work/empty"
says "can be used: libibverbs cannot be loaded" "${hiding[@]}" /dev/null "$library" "$mpxyd" "${doctor[@]}"
says "can be used: libibverbs lists no device" "${hiding[@]}" "$work/empty" /etc/libibverbs.d "$mpxyd" "${doctor[@]}"
says "can be used: rxe0 port 1 is not in the partition" "$mpxyd" "${doctor[@]}" --set pkey=0x8012

step "a lack of memory is not taken for a refusal of inline data"
mpxyd=$(with_profile mlx5) ADAPTER_QUEUE_LIMIT=200000 start_daemon a
refuses "cannot create a reliable (RC) queue pair for 512 sends" \
    "$mpxyd" send --socket "$(socket_of a)" --to "$(listen_of a)" --service 1 "$file"
stop_cleanly a
step "passed"
