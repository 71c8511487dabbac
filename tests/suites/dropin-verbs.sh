#!/usr/bin/env bash
# The drop-in libraries against Soft-RoCE: the same calls must have the same results on both. And
# programs under `mpxyd run` with the daemons on the verbs fabric.
# needs: qemu-system-x86 busybox-static cpio kmod iproute2 rdma-core ibverbs-providers
# needs: gcc libibverbs-dev librdmacm-dev ibverbs-utils rdmacm-utils perftest jq util-linux
seeds=${SEEDS:-20}

before_boot() {
    need_programs cc
    cc -Wall -Wextra -Werror -O1 -o "$work/differential" "$root/tests/dropin/differential.c" -libverbs -lrdmacm
    step "the transcript of mpxyd, between two daemons"
    start_daemon near listen=127.0.0.1:0
    start_daemon far "listen=127.0.0.2:$(listen_of near | cut -d: -f2)"
    XDG_CACHE_HOME=$work within "$mpxyd" run --socket "$(socket_of far)" -- \
        "$work/differential" 1 "$seeds" 127.0.0.2 0 "$(socket_of near)" "$(socket_of far)" >"$work/ours"
    [ "$(counter_of far bytes_in)" -gt 100000 ] || fail "the daemons carried too little"
    stop near
    stop far
}

# shellcheck source=verbs-lib.sh
source "$(dirname "$0")/verbs-lib.sh"

step "the transcript of Soft-RoCE"
seeds=$(grep -c 'part 0' "$RXE_OUT/ours")
within "$RXE_OUT/differential" 1 "$seeds" 192.0.2.1 1 >"$work/theirs"
grep -q '^the end' "$work/theirs" || fail "the transcript is cut short"
# The differences that docs/verbs-programs.md lists.
sed -E -e 's/^(bind a taken port:) 99/\1 98/' \
    -e '/mistake 6: 0$/ { n; s/status 11 /status 9 /; }' \
    -e 's/^(  receiver: id [0-9]+ status) 2 /\1 4 /' \
    -e '/mistake [45]: 0$/ { n; s/status 2 /status 4 /; }' "$work/theirs" >"$work/expected"
diff -u "$work/expected" "$RXE_OUT/ours" || fail "mpxyd (+) differs from Soft-RoCE (-)"

step "two keyed daemons on the verbs fabric"
ip address add 192.0.2.2/24 dev eth0
[[ $bin_dir != */debug ]] || cp "$bin_dir/libmpxy_verbs.so" "$work/"
"$mpxyd" keygen "$work/key" 2>/dev/null
start_daemon a listen=192.0.2.1:7468 "key_file=$work/key" socket_mode=0666 workers=1
start_daemon b listen=192.0.2.2:7468 "key_file=$work/key" socket_mode=0666 workers=1
run=(setpriv --reuid 65534 --regid 65534 --clear-groups "$mpxyd" run --lib-dir "$work/lib" --socket)

is_serving() { ss -Hltn 'sport = 18515' | grep -q . || status_of b | jq -e 'any(.clients[]; .listening != [])' >/dev/null; }

# pair BYTES PROOF 'SERVER' 'CLIENT'
pair() {
    local before
    step "$4"
    before=$(counter_of b bytes_in)
    # shellcheck disable=SC2086
    spawn server "${run[@]}" "$(socket_of b)" -- $3
    wait_until "the server" is_serving
    # shellcheck disable=SC2086
    says "$2" "${run[@]}" "$(socket_of a)" -- $4
    reap server || fail "$3"
    [ $(($(counter_of b bytes_in) - before)) -ge "$1" ] || fail "the daemons carried too little"
}

pair 81920 '20 iters' 'ibv_rc_pingpong -g 0 -c -e -n 20' 'ibv_rc_pingpong -g 0 -c -e -n 20 192.0.2.2'
pair 3000 rdma-ping-2 'rping -s -C 3 -S 1000 -V' 'rping -c -a 192.0.2.2 -C 3 -S 1000 -vV'
pair 1310720 ' 65536 ' 'ib_write_bw -F -n 20' 'ib_write_bw -F -n 20 192.0.2.2'
stop_cleanly a b
step passed
