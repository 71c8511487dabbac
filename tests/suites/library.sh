#!/usr/bin/env bash
# Runs the Rust library's examples through two daemons.
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"

start_daemon near
start_daemon far
far=$(listen_of far)

serve() {
    step "$1"
    spawn "$1" env MPXYD_SOCKET="$(socket_of far)" "$bin_dir/examples/$1" "${@:2}"
    wait_for_text "$1" listening
}

# ask NAME EXAMPLE ARGUMENT...
ask() { spawn "$1" env MPXYD_SOCKET="$(socket_of near)" "$bin_dir/examples/$2" "$far" "${@:3}"; }

# says NAME TEXT...: it ends well, having printed each of them.
says() {
    local text
    reap "$1" || fail "$1 failed"
    for text in "${@:2}"; do grep -qF "$text" "$work/$1.log" || fail "$1 did not say: $text"; done
}

serve hello
ask greeter hello
says greeter
says hello "hello through RDMA"

serve ping_pong
ask pinger ping_pong
says pinger "1000 round trips"
says ping_pong

# Aa and BB have the same hash.
serve key_value Aa=first BB=second colour=green
ask reader key_value colour BB Aa size
says reader "colour is green" "BB is second" "Aa is first" "size is not there"

serve counter
for i in 1 2 3 4; do ask "drawer$i" counter; done
for i in 1 2 3 4; do says "drawer$i"; done
wait_for_text counter "the counter is 400"
[ "$(sort -u "$work"/drawer?.log | grep -c ^ticket)" -eq 400 ] || fail "a ticket was drawn twice"

serve async_echo
for i in 1 2; do ask "caller$i" async_echo "one$i" "two$i"; done
for i in 1 2; do says "caller$i" "echo: one$i" "echo: two$i"; done

step "all examples ran"
