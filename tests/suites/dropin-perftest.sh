#!/usr/bin/env bash
# perftest under `mpxyd run`. ONLY=REGEX picks runs.
# needs: iproute2 jq util-linux perftest
# shellcheck source=dropin-lib.sh
source "$(dirname "$0")/dropin-lib.sh"
need_programs ib_write_bw unshare
start_hosts

# perf SIZE ITERATIONS COMMAND...: the table must have a row for that size.
perf() {
    local least=$(($1 * $2)) COUNTER=
    [[ $3 != ib_atomic_* ]] || least=$2 COUNTER=requests
    pair "$least" "^ *$1 +[0-9]+ +[0-9.]+ " "${@:3}" -F -n "$2" -- + "$H"
}

for verb in send write read atomic; do
    size=65536 small=2 sizes=(-s 1000000)
    [ $verb != atomic ] || size=8 small=8 sizes=(-A CMP_AND_SWAP)
    for cm in '' -R; do
        perf $size 200 ib_${verb}_bw $cm
        perf $small 50 ib_${verb}_lat $cm
    done
    perf $size 100 ib_${verb}_bw -b -q 4
    perf "$([ $verb = atomic ] && echo 8 || echo 1000000)" 20 ib_${verb}_bw -R -q 3 "${sizes[@]}"
    # A write's target gets no completion, so perftest has no events for it.
    if [ $verb != write ]; then
        perf $size 200 ib_${verb}_bw -e
        perf $small 50 ib_${verb}_lat -e
    fi
    [ $verb = atomic ] || perf 8388608 5 ib_${verb}_bw -a
done
perf 64 320 ib_write_bw -s 64 -I 64 -l 16
perf 65536 200 ib_send_bw --use-srq
perf 2 50 ib_send_lat -c UD
perf 65536 200 unshare --user --pid --ipc --mount --uts --fork --kill-child ib_write_bw
perf 65536 200 unshare --user --pid --ipc --mount --uts --net --fork --kill-child ib_write_bw -R
finish
