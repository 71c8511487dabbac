#!/usr/bin/env bash
# MPI jobs under `mpxyd run`, from their start to their end, while either daemon or both are upgraded
# at random moments. UPGRADES says how many times, at least, on each route.
# needs: iproute2 jq util-linux gcc openmpi-bin libopenmpi-dev strace
# shellcheck source=dropin-lib.sh
source "$(dirname "$0")/dropin-lib.sh"
need_programs mpirun.openmpi mpicc.openmpi
start_hosts
start_remote_shell
CC=mpicc.openmpi compile job

upgrade() { on "$1" mpxyd upgrade --timeout 25 >>"$work/upgrades.log" 2>&1 || fail "upgrading $1"; }

upgrade_at_random() {
    local other
    sleep "0.$((RANDOM % 4))"
    case $((RANDOM % 3)) in
    0) upgrade a ;;
    1) upgrade b ;;
    2)
        upgrade a &
        other=$!
        upgrade b
        wait $other
        ;;
    esac
}

# With no flag the route is UCX. The other is libfabric, which connects through rdma_cm.
for route in '' '--mca pml cm'; do
    step "Open MPI $route"
    count=0
    while [ $count -lt "${UPGRADES:-3}" ]; do
        before=$(carried)
        # shellcheck disable=SC2086
        openmpi 4 $route job 4000000
        spawn client "$work/on" a mpxyd run -- "${launch[@]}"
        deadline=$((SECONDS + 5 * patience))
        until has_ended client; do
            [ $SECONDS -lt $deadline ] || fail "the job does not end"
            upgrade_at_random
            count=$((count + 1))
        done
        reap client || fail "the job"
        shows client '^4 ranks agree'
        [ $(($(carried) - before)) -ge 48000000 ] || fail "the job did not go through the daemons"
    done
    echo "$count upgrades"
    expect_empty
done
finish
