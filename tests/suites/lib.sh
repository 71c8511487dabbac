# shellcheck shell=bash
# What the suite scripts share. Source it first; it is not a suite itself.
#
# Gives $root (the repository), $bin_dir, $mpxyd and $work, a temporary folder. At exit it ends
# every process that `spawn` started, runs what `defer` was given, shows the logs if the suite
# failed, and removes $work.
#
# Settings: MPXYD_BIN_DIR (target/release), MPXYD_TEST_FABRIC (tcp), MPXYD_TEST_IP (127.0.0.1),
# MPXYD_TEST_PATIENCE (seconds for any one wait, 90), CI (a skip is a failure).
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
bin_dir=$(cd "$root" && realpath -m "${MPXYD_BIN_DIR:-target/release}")
mpxyd=$bin_dir/mpxyd
patience=${MPXYD_TEST_PATIENCE:-90}
work=$(mktemp -d -t mpxyd-suite-XXXXXX)
chmod 755 "$work"
declare -A pids=()
deferred=()

finish_suite() {
    # Deferred functions see these locals, so their names are ones that no suite uses.
    local _status=$? _name _log _i
    set +e
    for _name in "${!pids[@]}"; do stop "$_name" KILL; done
    for ((_i = ${#deferred[@]} - 1; _i >= 0; _i--)); do eval "${deferred[_i]}"; done
    if [ "$_status" -ne 0 ]; then
        for _log in "$work"/*.log; do
            [ -s "$_log" ] && echo "--- $(basename "$_log")" && tail -n 40 "$_log"
        done >&2
    fi
    rm -rf "$work"
    exit "$_status"
}
trap finish_suite EXIT
trap 'exit 130' INT TERM

# defer COMMAND...: runs it at exit, latest first.
defer() { deferred+=("$(printf '%q ' "$@")"); }

step() { echo "[${SECONDS}s] $*"; }

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# skip REASON: ends a suite that cannot run here.
skip() {
    [ -z "${CI:-}" ] || fail "cannot run, and CI is set: $*"
    echo "*** SKIPPED $0: $* ***" >&2
    exit 0
}

need_root() { [ "$(id -u)" -eq 0 ] || skip "it needs root"; }

need_programs() {
    local name
    for name; do command -v "$name" >/dev/null || skip "it needs the program $name"; done
}

# wait_until WHAT COMMAND...: repeats the command until it succeeds.
wait_until() {
    local what=$1 deadline=$((SECONDS + patience))
    shift
    until "$@"; do
        [ "$SECONDS" -lt "$deadline" ] || fail "gave up waiting for $what"
        sleep 0.05
    done
}

# within COMMAND...: runs a program that must not hang.
within() { timeout --foreground -k 5 "$patience" "$@"; }

# spawn NAME COMMAND...: starts it in the background, with its output in $work/NAME.log.
spawn() {
    local name=$1
    shift
    : >"$work/$name.log"
    "$@" >>"$work/$name.log" 2>&1 </dev/null &
    pids[$name]=$!
}

has_ended() { ! kill -0 "${pids[$1]}" 2>/dev/null; }

# reap NAME: waits for its end, and returns its exit status.
reap() {
    local pid=${pids[$1]}
    wait_until "the end of $1" has_ended "$1"
    unset "pids[$1]"
    wait "$pid"
}

# stop NAME [SIGNAL]: ends it, however it takes that.
stop() {
    kill -s "${2:-TERM}" "${pids[$1]}" || true
    reap "$1" || true
} 2>/dev/null

has_written() {
    local ended=
    if has_ended "$1"; then ended=yes; fi
    grep -qF -- "$2" "$work/$1.log" && return
    [ -z "$ended" ] || fail "$1 ended without writing '$2'"
    return 1
}

# wait_for_text NAME TEXT
wait_for_text() { wait_until "'$2' from $1" has_written "$1" "$2"; }

socket_of() { echo "$work/$1.sock"; }

status_of() { "$mpxyd" status --socket "$(socket_of "$1")" --json; }

# listen_of NAME: the ADDR:PORT that the daemon bound.
listen_of() { status_of "$1" | sed -nE 's/.*"listen": ?"([^"]+)".*/\1/p'; }

# counter_of NAME COUNTER
counter_of() {
    status_of "$1" | tr -d ' \n' | sed -nE "s/.*\"counters\":\{[^}]*\"$2\":([0-9]+).*/\1/p"
}

is_ready() {
    ! has_ended "$1" || fail "daemon $1 ended at its start"
    status_of "$1" >/dev/null 2>&1
}

# start_daemon NAME [KEY=VALUE]...: two workers, any free port, unauthenticated unless given a
# key_file. With NETNS set, it runs in that network namespace.
start_daemon() {
    local name=$1 setting command=("$mpxyd") open=(allow_unauthenticated=1)
    shift
    [ -z "${NETNS:-}" ] || command=(ip netns exec "$NETNS" "$mpxyd")
    [[ "$*" != *key_file=* ]] || open=()
    : >"$work/$name.conf"
    command+=(-P -O "$work/$name.conf")
    for setting in "socket_path=$(socket_of "$name")" "lock_file=$work/$name.pid" log_file=stderr \
        "listen=${MPXYD_TEST_IP:-127.0.0.1}:0" "fabric=${MPXYD_TEST_FABRIC:-tcp}" workers=2 \
        mcm_affinity=0 "${open[@]}" "$@"; do
        command+=(--set "$setting")
    done
    spawn "$name" "${command[@]}"
    wait_until "daemon $name" is_ready "$name"
}

# transfer FROM TO FILE [SEND_MEMORY [RECV_MEMORY]]: sends the file between two daemons, and
# compares it. The copy is made at $COPY, or in $work.
transfer() {
    local copy=${COPY:-$work/transferred}
    spawn recv "$mpxyd" recv --socket "$(socket_of "$2")" --service 4791 \
        --memory "${5:-${4:-shared}}" "$copy"
    wait_for_text recv listening
    within "$mpxyd" send --socket "$(socket_of "$1")" --to "$(listen_of "$2")" --service 4791 \
        --memory "${4:-shared}" "$3" || fail "send"
    reap recv || fail "recv"
    cmp "$3" "$copy" || fail "the copy of $3 differs"
    rm "$copy"
}
