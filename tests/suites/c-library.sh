#!/usr/bin/env bash
# libmpxy as a C programmer gets it: installed, found by pkg-config, linked both ways, and run.
# needs: gcc g++ pkg-config binutils
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"
need_programs cc c++ pkg-config nm readelf

step "installing"
MPXYD_BIN_DIR=$bin_dir "$root/clients/mpxy/install.sh" "$work/prefix"
export PKG_CONFIG_PATH=$work/prefix/lib/pkgconfig LD_LIBRARY_PATH=$work/prefix/lib
header=$work/prefix/include/mpxy.h
library=$work/prefix/lib/libmpxy.so
[[ $(readelf -d "$library") == *'soname: [libmpxy.so.1]'* ]] || fail "the soname is wrong"
diff <(nm -D --defined-only "$library" | awk '{ print $3 }' | sort) \
    <(grep -v '^ *//' "$header" | grep -oP '\bmpxy_\w+(?=\()' | sort) ||
    fail "the library and the header list different calls"
# Padding would hide from the check that fields unknown to the library are zero.
cc -std=c99 -Wall -Wextra -Wpedantic -Wpadded -Werror -fsyntax-only "$header"
c++ -Wall -Wextra -Werror -fsyntax-only -x c++ "$header"

# build SOURCE FLAG...
build() { cc -Wall -Wextra -Werror -O1 -pthread -o "$work/$(basename "$1" .c)" "$@"; }
read -ra shared < <(pkg-config --cflags --libs mpxy)
read -ra static < <(pkg-config --cflags --libs --static mpxy | sed 's/-lmpxy/-l:libmpxy.a/')
for source in "$root"/clients/mpxy/examples/*.c "$root"/tests/c/mpxy/{rules,process,threads,numbers}.c; do
    build "$source" "${shared[@]}"
done
build "$root/tests/c/mpxy/operations.c" "${static[@]}"
[[ $(readelf -d "$work/operations") != *libmpxy* ]] || fail "the static build needs the shared library"

start_daemon near
start_daemon far
target=$(listen_of far)

serve() {
    step "the $1 example"
    spawn server env "MPXYD_SOCKET=$(socket_of far)" "$work/$1"
    wait_for_text server listening
}
export MPXYD_SOCKET=$work/near.sock

serve ping-pong
[ "$(within "$work/ping-pong" "$target")" = "counted to 200" ] || fail "ping-pong miscounted"
reap server

serve key-value
answers=$(within "$work/key-value" "$target" Peru Mars Kenya | xargs)
[ "$answers" = "Peru: Lima Mars: not found Kenya: Nairobi" ] || fail "the lookup gave: $answers"
reap server

serve counter
for i in 1 2 3 4; do spawn "adder$i" "$work/counter" "$target"; done
for name in adder{1,2,3,4} server; do reap "$name" || fail "$name"; done
grep -qx "the counter is 4000" "$work/server.log" || fail "increments were lost"

step "every operation, linked statically"
within "$work/operations" "$(socket_of near)" "$(socket_of far)"
step "the rules of the interface"
within "$work/rules" "$(socket_of near)"
step "queue pair numbers, datagrams and ids"
within "$work/numbers" "$(socket_of near)"
step "every pair of calls from two threads"
within "$work/threads" "$(socket_of near)"
step "closed streams, a file size limit and signals"
within "$work/process" "$(socket_of near)"

step "a client made from docs/protocol.md alone"
build "$root/tests/c/protocol.c"
within "$work/protocol" "$(socket_of near)" "$(socket_of far)"
