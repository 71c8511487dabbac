# shellcheck shell=bash
# Runs uDAPL's stock test programs in pairs. Source it after lib.sh; it is not a suite itself.
#
# Set $host to the server's address, and call `through` or `stock` for "server" and for "client".
# Several of the programs exit 0 after failing, so each run is judged by what it prints.
# shellcheck disable=SC2154

# provider SIDE LIBRARY PARAMETERS: both sides call their IA "ia", since servers pass the name on.
provider() {
    echo "ia u2.0 nonthreadsafe default $2 dapl.2.0 \"$3\" \"\"" >"$work/$1.dat"
}

declare -A preload=()

# through SIDE DAEMON CM
through() {
    provider "$1" "$bin_dir/libdaplompxy.so" "socket=$(socket_of "$2") cm=$3"
    preload[$1]=
}

# stock SIDE CM [PRELOAD]
stock() {
    provider "$1" "libdaplo$2.so.2" "rxe0 1"
    preload[$1]=${3:-}
}

# start_side SIDE COMMAND...
start_side() {
    local side=$1
    shift
    spawn "$side" env "DAT_OVERRIDE=$work/$side.dat" "LD_PRELOAD=${preload[$side]}" stdbuf -oL "$@"
}

# judge SIDE TEXT...: waits for its end. It must have printed each text, and no complaint.
judge() {
    local side=$1 text
    shift
    reap "$side" || fail "the $side exited with status $?"
    for text; do
        grep -qF -- "$text" "$work/$side.log" || fail "the $side did not print '$text'"
    done
    if grep -E 'ERR|Error|error|FAIL|[Ff]ailed' "$work/$side.log"; then fail "the $side complained"; fi
}

# A probing connection would use up the server's only accept.
offers_address() {
    ! has_ended server || fail "the server ended at its start"
    [ -n "$(ss -Hltn 'sport = :15828')" ]
}

# run_pair PROGRAM FLAGS TEXT...: for dtest, dtestcm and dtestx. Two of the servers listen only
# after they have sent their address, so a run in which the client came too early is repeated.
run_pair() {
    local program=$1 flags try
    read -ra flags <<<"$2"
    shift 2
    step "$program ${flags[*]}"
    for try in 1 2 3 4; do
        start_side server "$program" -P ia "${flags[@]}"
        wait_until "the server's address" offers_address
        start_side client "$program" -P ia -h "$host" "${flags[@]}"
        wait_until "the end of the client" has_ended client
        grep -qE 'NON_PEER_REJECTED|0x4003' "$work/client.log" || break
        [ "$try" -lt 4 ] || fail "the server refuses every connection"
        stop client
        stop server KILL
    done
    judge client "$@"
    judge server "$@"
}

# run_dtest FLAGS [TEXT...]
run_dtest() { run_pair dtest "$1" "DAPL Test Complete. PASSED" "${@:2}"; }

start_dapltest() {
    start_side server dapltest -T S -D ia
    wait_for_text server "Service Point Ready"
}

# run_dapltest TEXT ARGUMENT...
run_dapltest() {
    local text=$1
    shift
    step "dapltest $*"
    start_side client dapltest "$1" "$2" -D ia -s "$host" "${@:3}"
    judge client "$text"
}

end_dapltest() {
    run_dapltest "" -T Q
    judge server "Exiting"
}

# Sends, writes and reads in several segments, validated, on two threads with two endpoints each.
run_transactions() {
    run_dapltest "Total WQE" -T T -i "$1" -t 2 -w 2 -V \
        client SR 256 server RW 4096 2 server SR 256 client RR 4096 2 client SR 1024 3
}
