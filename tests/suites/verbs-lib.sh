# shellcheck shell=bash
# What the suites of the verbs fabric share. Sourcing it runs the suite again inside the Soft-RoCE
# machine, and returns only there.
# shellcheck source=lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

# build_profiles: for a suite's before_boot, if it uses with_profile.
build_profiles() {
    need_programs cc
    [ -f /usr/include/infiniband/verbs.h ] || skip "it needs libibverbs-dev"
    cc -O1 -Wall -Wextra -Werror -shared -fPIC -o "$work/adapter-profile.so" \
        "$root/tests/vm/adapter-profile.c" -ldl -Wl,--no-as-needed -libverbs
}

if [ -z "${RXE_OUT:-}" ] || [ ! -d /rxe-job ]; then
    need_programs qemu-system-x86_64 busybox cpio rdma
    if declare -F before_boot >/dev/null; then before_boot; fi
    cd "$root"
    RXE_OUT=$work RXE_TIMEOUT=${RXE_TIMEOUT:-750} tests/vm/rxe-vm \
        "MPXYD_BIN_DIR=$(printf %q "$bin_dir") tests/suites/$(basename "$0") 2>&1 | cat; exit \${PIPESTATUS[0]}"
    exit
fi

export MPXYD_TEST_FABRIC=verbs MPXYD_TEST_IP=192.0.2.1

# Any user can run the programs from here, and faster than over the host's file system.
chmod 777 "$work"
cp "$mpxyd" "$work/"
mpxyd=$work/mpxyd

# Starting a process is slow under emulation, so `wait_until` pauses longer here, and without one.
exec {silence}<> <(:)
sleep() { read -r -t 0.2 -u "$silence" || true; }

# ordinary KIB PROGRAM: prints the path of a wrapper that runs it as nobody, under a memlock limit.
ordinary() {
    local wrapper=$2-$1
    printf '#!/bin/sh\nexec prlimit --memlock=%s setpriv --reuid=65534 --regid=65534 %s "$@"\n' \
        "$(($1 * 1024))" "--clear-groups $2" >"$wrapper"
    chmod 755 "$wrapper"
    echo "$wrapper"
}

# with_profile NAME: prints the path of a wrapper that runs mpxyd on that adapter.
with_profile() {
    local wrapper=$work/mpxyd-$1
    [ -f "$work/adapter-profile.so" ] || cp "$RXE_OUT/adapter-profile.so" "$work/"
    printf '#!/bin/sh\nADAPTER_PROFILE=%s LD_PRELOAD=%s exec %s "$@"\n' \
        "$1" "$work/adapter-profile.so" "$work/mpxyd" >"$wrapper"
    chmod 755 "$wrapper"
    echo "$wrapper"
}

# random_file BYTES: prints the path of a file of that size.
random_file() {
    [ -f "$work/$1.bin" ] || head -c "$1" /dev/urandom >"$work/$1.bin"
    echo "$work/$1.bin"
}

# says TEXT COMMAND...: the command must succeed, and write the text.
says() {
    local text=$1
    shift
    within "$@" >"$work/said.log" 2>&1 || fail "$*"
    grep -qF -- "$text" "$work/said.log" || fail "no '$text' from $*"
}

# refuses TEXT COMMAND...: the command must fail in good order, and write the text.
refuses() {
    local text=$1 status=0
    shift
    within "$@" >"$work/said.log" 2>&1 || status=$?
    [ "$status" -eq 1 ] || fail "status $status from $*"
    grep -qF -- "$text" "$work/said.log" || fail "no '$text' from $*"
}

# The arguments that run doctor for a daemon that could start here.
doctor=(doctor -O /dev/null --set "socket_path=$work/none.sock" --set "lock_file=$work/none.pid"
    --set listen=127.0.0.1:0)

# start_self_test [ARGUMENT]...
# shellcheck disable=SC2120
start_self_test() { spawn self-test "$mpxyd" "${doctor[@]}" --self-test "$@"; }

# finish_self_test SKIPPED: it must pass, but for that many checks of what the device lacks.
finish_self_test() {
    reap self-test || { grep -A 5 ^FAIL "$work/self-test.log" || true; fail "the self-test"; }
    grep -E "^[1-9][0-9]* passed, $1 skipped, 0 failed" "$work/self-test.log" ||
        fail "the self-test did not skip $1 checks"
}

# stop_cleanly NAME...: each daemon must still run, and end with success.
stop_cleanly() {
    local name
    for name; do
        kill "${pids[$name]}" || fail "daemon $name had ended"
        reap "$name" || fail "daemon $name did not end cleanly"
    done
}
