# shellcheck shell=bash
# What the suites of the drop-in libraries share: hosts a and b, which are network namespaces with
# a keyed daemon each. Daemons and programs run as nobody.
# shellcheck source=lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
need_root
need_programs ip ss setpriv unshare jq

declare -A address=([a]=192.0.2.1 [b]=192.0.2.2)
H=${address[b]}

# $work/on HOST COMMAND...: runs it there, as nobody and with a bare environment. With one IPC
# namespace, UCX would use shared memory between the hosts, whose wake-ups cannot cross networks.
cat >"$work/on" <<ON
#!/bin/sh
host=\$1
shift
cd "$work/home" && exec ip netns exec "dropin$$\$host" \\
    unshare --uts --ipc sh -c 'echo "\$0" >/proc/sys/kernel/hostname && exec "\$@"' "host-\$host" \\
    setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps=-all --no-new-privs \\
    env -i PATH="$work/bin:/usr/sbin:/usr/bin:/sbin:/bin" HOME="$work/home" SHELL=/bin/sh \\
    MPXYD_SOCKET="$work/\$host.sock" "\$@"
ON
chmod 755 "$work/on"
on() { "$work/on" "$@"; }

start_host() {
    spawn "$1" "$work/on" "$1" mpxyd -P -O /dev/null --set "socket_path=$(socket_of "$1")" \
        --set "lock_file=$work/home/$1.pid" --set log_file=stderr --set mcm_affinity=0 \
        --set "listen=${address[$1]}:7468" --set "key_file=$work/home/key" --set fabric=tcp
    wait_until "daemon $1" is_ready "$1"
}

# make_hosts: the namespaces and the key, with no daemon yet.
make_hosts() {
    local host
    chown 65534 "$work"
    install -d -o 65534 "$work/home" "$work/bin"
    install -m 755 "$mpxyd" "$work/bin/"
    # A debug build does not carry the library.
    [[ $bin_dir != */debug ]] || install -m 644 "$bin_dir/libmpxy_verbs.so" "$work/bin/"
    for host in a b; do
        ip netns add "dropin$$$host" || skip "it needs network namespaces"
        defer ip netns delete "dropin$$$host"
    done
    ip -n "dropin$$a" link add eth0 type veth peer eth0 netns "dropin$$b"
    for host in a b; do
        ip -n "dropin$$$host" address add "${address[$host]}/24" dev eth0
        ip -n "dropin$$$host" link set eth0 up
        ip -n "dropin$$$host" link set lo up
    done
    on a mpxyd keygen key 2>/dev/null
}

start_hosts() {
    make_hosts
    start_host a
    start_host b
}

# compile NAME: builds tests/dropin/NAME.c against the system's libraries.
compile() {
    "${CC:-cc}" -Wall -Wextra -Werror -O1 -pthread -o "$work/bin/$1" "$root/tests/dropin/$1.c" \
        -libverbs -lrdmacm -ldl
}

# carried: the bytes that both daemons have placed in programs' memory. Atomics place none, so
# COUNTER can name another.
carried() { echo $(($(counter_of a "${COUNTER:-bytes_in}") + $(counter_of b "${COUNTER:-bytes_in}"))); }

# moving BYTES COMMAND...: at least that much must go through the daemons meanwhile.
moving() {
    local least=$1 before
    shift
    before=$(carried)
    "$@"
    [ $(($(carried) - before)) -ge "$least" ] ||
        fail "the daemons carried $(($(carried) - before)) ${COUNTER:-bytes}, not $least: $*"
}

# shows NAME PATTERN: its output must match.
shows() { grep -qE -- "$2" "$work/$1.log" || fail "no '$2' from the $1"; }

# A server is ready once it has a TCP port or one of rdma_cm's.
is_serving() {
    ! has_ended server || fail "the server ended at its start"
    on b ss -Hltn 'sport != 7468' | grep -q . ||
        status_of b | jq -e 'any(.clients[]; .listening != [])' >/dev/null
}

is_deserted() { status_of "$1" | jq -e '.clients == [] and .connections == []' >/dev/null; }

serve() {
    wait_until "the last program to leave" is_deserted b
    spawn server "$work/on" b mpxyd run -- "$@"
    wait_until "the server" is_serving
}

call() { within "$work/on" a mpxyd run -- "$@" >"$work/client.log" 2>&1 || fail "the client: $*"; }

# wanted TITLE: starts a step, unless ONLY passes it over.
wanted() { [[ $1 =~ ${ONLY:-} ]] && step "$1"; }

# pair BYTES PROOF SERVER... -- CLIENT...: runs a server on b and a client on a. Both must succeed,
# and the client must write its PROOF, if any. In CLIENT, a leading + stands for SERVER.
pair() {
    local least=$1 proof=$2 server=()
    shift 2
    while [ "$1" != -- ]; do server+=("$1") && shift; done
    shift
    [ "$1" != + ] || set -- "${server[@]}" "${@:2}"
    wanted "$*" || return 0
    serve "${server[@]}"
    moving "$least" call_and_reap "$@"
    [ -z "$proof" ] || shows client "$proof"
}

call_and_reap() {
    call "$@"
    reap server || fail "the server of: $*"
}

# is_empty HOST: its daemon holds nothing for anybody.
is_empty() { is_deserted "$1" && status_of "$1" | jq -e 'all(.resources[]; .held == 0)' >/dev/null; }

expect_empty() {
    wait_until "a to be empty" is_empty a
    wait_until "b to be empty" is_empty b
}

finish() {
    expect_empty
    step passed
}

# start_remote_shell: $work/bin/rsh then runs commands on b, which get no variable of the caller's.
start_remote_shell() {
    on b mkfifo commands
    # shellcheck disable=SC2016
    spawn shell "$work/on" b sh -c 'while read -r line; do sh -c "$line" </dev/null & done <>commands'
    cat >"$work/bin/rsh" <<'RSH'
#!/bin/sh
shift
status=$HOME/status.$$
mkfifo "$status"
exec 3<>"$status"
printf '(%s); echo $? 1<>%s\n' "$*" "$status" >"$HOME/commands"
read -r outcome <&3
rm "$status"
exit "$outcome"
RSH
    # These hosts share their files, so their sockets have different names.
    cat >"$work/bin/here" <<HERE
#!/bin/sh
exec $work/bin/mpxyd run --socket "$work/\$(hostname | cut -d- -f2).sock" -- "\$@"
HERE
    # A container. All have the same address, to which no host has a route.
    cat >"$work/bin/contained" <<'CONTAINED'
#!/bin/sh
exec unshare --user --map-root-user --pid --ipc --mount --net --uts --fork --kill-child --mount-proc sh -ec '
    mount -t tmpfs none /dev/shm
    mount -t sysfs none /sys
    ip link add inner type veth peer unused
    ip address add 10.88.0.2/24 dev inner
    for link in lo inner unused; do ip link set $link up; done
    exec "$@"' sh "$@"
CONTAINED
    chmod 755 "$work"/bin/{rsh,here,contained}
}

# Each launcher takes RANKS ARGUMENTS..., and sets $launch to a command that puts half of the ranks
# on each host. Their flags only describe the hosts, which share few cores.
openmpi() {
    launch=("${MPIRUN:-mpirun.openmpi}" --mca plm_rsh_agent rsh --mca mpi_yield_when_idle 1 --bind-to none
        -np "$1" -H "${address[a]}:$(($1 / 2)),$H:$(($1 / 2))" "${@:2}")
}

# UCX would find shared memory between these hosts, so its transports are named.
mpich() {
    launch=("${MPIEXEC:-mpiexec.mpich}" -launcher rsh -launcher-exec "$work/bin/rsh" -envnone -iface eth0
        -hosts "${HOSTS:-${address[a]},$H}" -ppn $(($1 / 2)) -n "$1"
        env 'UCX_TLS=rc_verbs,ud_verbs,self' "$work/bin/here" env "${@:2}")
}

# job BYTES PROOF LAUNCHER RANKS ARGUMENTS...
job() {
    wanted "${*:3}" || return 0
    "${@:3}"
    moving "$1" call "${launch[@]}"
    shows client "$2"
}

# contained_jobs LAUNCHER RANKS ARGUMENTS...: on both hosts, and then all on a, through its daemon.
contained_jobs() {
    wanted "in containers: $*" || return 0
    ONLY='' job 24000000 "^$2 ranks agree" "$@" 4000000
    local before
    before=$(counter_of b bytes_in)
    ONLY='' HOSTS=${address[a]} job 24000000 '^2 ranks agree' "$1" 2 "${@:3}" 4000000
    [ "$(counter_of b bytes_in)" -eq "$before" ] || fail "b carried some of it"
}

has_carried() { [ "$(counter_of a bytes_in)" -gt "$1" ]; }

# killed_job rank|daemon LAUNCHER RANKS ARGUMENTS...: kills one on b in the middle of a job that
# has no end. The job must fail within the peer timeout, and leave nothing behind.
killed_job() {
    wanted "a killed $1: ${*:2}" || return 0
    local enough=$(($(counter_of a bytes_in) + 3000000))
    "${@:2}" 300000 forever
    spawn client "$work/on" a mpxyd run -- "${launch[@]}"
    wait_until "the job to run" has_carried $enough
    if [ "$1" = daemon ]; then
        stop b KILL
    else
        kill -KILL "$(status_of b | jq '.clients[0].pid')"
    fi
    patience=30 wait_until "the end of the job" has_ended client
    ! reap client || fail "the job succeeded"
    [ "$1" != daemon ] || start_host b
    expect_empty
}
