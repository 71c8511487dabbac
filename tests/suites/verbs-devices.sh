#!/usr/bin/env bash
# The verbs fabric while Soft-RoCE devices come, go and change, and the choice of a fabric.
# needs: gcc libibverbs-dev qemu-system-x86 busybox-static cpio kmod iproute2 rdma-core ibverbs-providers jq

before_boot() { build_profiles; }

# shellcheck source=verbs-lib.sh
source "$(dirname "$0")/verbs-lib.sh"

file=$(random_file 1000003)
declare -A feeds=()

# port_is DAEMON DEVICE true|false|absent: whether that port is active.
port_is() {
    local active
    active=$(status_of "$1" | jq -r --arg name "$2" '.ports[] | select(.device == $name) | .active')
    [ "${active:-absent}" = "$3" ]
}

await_port() {
    wait_until "$1 to be $2 at a" port_is a "$@"
    wait_until "$1 to be $2 at b" port_is b "$@"
}

# begin NAME DEVICE SERVICE MEMORY [TO]: starts a transfer from a to b, and sends its first part.
begin() {
    local common=(--device "$2" --service "$3" --memory "$4" --cm "${CM:-mcm}") feed
    spawn "$1-recv" "$mpxyd" recv --socket "$(socket_of b)" "${common[@]}" "$work/$1.out"
    wait_for_text "$1-recv" listening
    mkfifo "$work/$1.in"
    # The sender must not inherit the writing end of another's pipe, or that one would never end.
    # shellcheck disable=SC2016
    spawn "$1-send" bash -c 'for fd in $0; do exec {fd}>&-; done; exec "$@"' "${feeds[*]}" \
        "$mpxyd" send --socket "$(socket_of a)" --to "${5:-$(listen_of b)}" "${common[@]}" "$work/$1.in"
    exec {feed}>"$work/$1.in"
    feeds[$1]=$feed
    within cat "$file" >&"$feed" || fail "the first part of $1"
    # The sender enlarges its pipe, which takes the whole part before there is a connection.
    wait_for_text "$1-send" "connected to"
}

# feed_rest NAME: sends the second part, if anyone still reads it.
feed_rest() {
    local feed=${feeds[$1]}
    within cat "$file" >&"$feed" || true
    exec {feed}>&-
    unset "feeds[$1]"
}

complete_transfer() {
    feed_rest "$1"
    reap "$1-send" || fail "send $1"
    reap "$1-recv" || fail "recv $1"
    cat "$file" "$file" | cmp - "$work/$1.out" || fail "the copy of $1 differs"
}

# address_for ucm|scm: that of b on rxe1.
address_for() {
    if [ "$1" = scm ]; then echo 192.0.2.1; else ucm_address_of b; fi
}

ucm_address_of() { status_of "$1" | jq -r '.ports[] | select(.device == "rxe1") | .ucm_address'; }

stock_gids_are_ipv4() { [[ $(ucm_address_of a) == *ffffc6336401* && $(ucm_address_of b) == *ffffc6336401* ]]; }

cross() {
    begin "$@"
    complete_transfer "$1"
}

step "fabric auto takes the adapter, and a mismatch is named on both sides"
# A real adapter that is removed refuses to have its objects destroyed, unless libibverbs is told.
mpxyd=$(with_profile mlx5) start_daemon a fabric=auto allow_scm=1
start_daemon plain fabric=tcp
[ "$(status_of a | jq -r .fabric)" = verbs ] || fail "auto did not choose verbs"
for pair in "a plain" "plain a"; do
    read -r from to <<<"$pair"
    refuses "fabric mismatch" \
        "$mpxyd" send --socket "$(socket_of "$from")" --to "$(listen_of "$to")" --service 1 "$file"
done
says "GID 192.0.2.1 (index 1)" "$mpxyd" doctor -O /dev/null --socket "$(socket_of a)"
stop_cleanly plain

step "a device that appears late is picked up, and clients choose by name"
start_daemon b allow_scm=1
start_daemon picky device=rxe1 gid_index=0
refuses "rxe1" "$mpxyd" recv --socket "$(socket_of a)" --device rxe1 --service 1 "$work/never"
refuses "there is no rxe1" "$mpxyd" doctor -O /dev/null --set device=rxe1 --set listen=127.0.0.1:0
ip link add eth1 mtu 9000 type dummy
ip address add 198.51.100.1/24 dev eth1
ip link set eth1 up
rdma link add rxe1 type rxe netdev eth1
await_port rxe1 true
wait_until "rxe1 at picky" port_is picky rxe1 true
[[ $(status_of picky | jq -r '.ports[].gid') == fe80:* ]] || fail "device or gid_index was ignored"
begin bystander rxe0 1 ordinary
cross late rxe1 1 shared
raw=$(status_of b | jq -r '.ports[] | select(.device == "rxe1") | .mcm_address')
cross raw rxe1 2 ordinary "$raw"

step "a link flaps"
ip link set eth1 down
await_port rxe1 false
says "its state is DOWN" "$mpxyd" doctor -O /dev/null --socket "$(socket_of a)"
refuses "rxe1" "$mpxyd" recv --socket "$(socket_of a)" --device rxe1 --service 3 "$work/never"
ip link set eth1 up
await_port rxe1 true
cross flapped rxe1 3 ordinary

step "a lowered MTU ends the connections that it is too small for, and new ones fit it"
begin jumbo rxe1 6 shared
ip link set eth1 mtu 1500
if reap jumbo-recv; then fail "a connection outlived its MTU"; fi
feed_rest jumbo
if reap jumbo-send; then fail "a connection outlived its MTU"; fi
grep -q "MTU was lowered to 1024" "$work"/jumbo-*.log || fail "the MTU was not named"
cross small rxe1 6 shared

step "without IPv6, UCM and SCM use the IPv4 GID, and a link-local one that was set is named"
echo 1 >/proc/sys/net/ipv6/conf/eth1/disable_ipv6
wait_for_text picky "has only the GID fe80:"
wait_until "a and b to leave the link-local GID" stock_gids_are_ipv4
for cm in ucm scm; do
    CM=$cm cross "$cm" rxe1 7 shared "$(address_for "$cm")"
done

step "a device is removed under two connections"
begin direct rxe1 4 shared
begin staged rxe1 5 ordinary
# This returns only once every daemon has let go of the device, and no signal ends its wait.
spawn removal rdma link delete rxe1
reap removal || fail "the device was not removed"
await_port rxe1 absent
for name in direct staged; do
    if reap "$name-recv"; then fail "recv $name succeeded without its device"; fi
    feed_rest "$name"
    if reap "$name-send"; then fail "send $name succeeded without its device"; fi
    [ ! -e "$work/$name.out" ] || fail "a partial file was left"
done

step "it returns"
rdma link add rxe1 type rxe netdev eth1
await_port rxe1 true
cross returned rxe1 4 shared
cross returned-staged rxe1 5 ordinary

step "the connection on the other device noticed nothing"
complete_transfer bystander
[ "$(counter_of a verbs_devices_lost)" = 1 ] || fail "the loss was not counted once"
stop_cleanly a b picky
if grep "cannot destroy" "$work/a.log"; then fail "the removed device's objects leaked"; fi
step "passed"
