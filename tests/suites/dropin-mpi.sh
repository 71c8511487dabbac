#!/usr/bin/env bash
# libfabric, UCX, Open MPI, MPICH and fio under `mpxyd run`. ONLY=REGEX picks runs.
# needs: iproute2 jq util-linux gcc libfabric-bin ucx-utils openmpi-bin libopenmpi-dev netpipe-openmpi
# needs: python3-mpi4py python3-numpy fio mpich libmpich-dev
# shellcheck source=dropin-lib.sh
source "$(dirname "$0")/dropin-lib.sh"
need_programs fi_pingpong ucx_perftest mpirun.openmpi mpicc.openmpi mpicc.mpich NPopenmpi fio
start_hosts
start_remote_shell
CC=mpicc.mpich compile job
mv "$work/bin/job" "$work/bin/mpich-job"
CC=mpicc.openmpi compile job

for endpoint in msg rdm; do
    pair 10000000 '^1m ' fi_pingpong -p verbs -e $endpoint -c -I 5 -- + "$H"
done

# Between two namespaces of one machine, UCX would otherwise find shared memory.
ucx=(env 'UCX_TLS=rc_verbs,ud_verbs' ucx_perftest)
for test in tag_bw tag_lat ucp_put_bw ucp_get; do
    pair 10000000 Final: "${ucx[@]}" -- + "$H" -t $test -s 200000 -n 50 -w 5
done
for test in ucp_fadd ucp_cswap; do
    COUNTER=requests pair 50 Final: "${ucx[@]}" -- + "$H" -t $test -s 8 -n 50 -w 5
done

fio=(fio --name=test --ioengine=rdma --port=8998 --bs=64k --size=8m --iodepth=4)
pair 8000000 'err= 0' "${fio[@]}" --rw=read -- "${fio[@]}" --rw=write --hostname="$H" --verb=write

cp "$root/tests/dropin/sum.py" "$work/home/"
# With no flag the route is UCX. The other is libfabric.
for route in '' '--mca pml cm'; do
    # shellcheck disable=SC2086
    {
        job 48000000 '^4 ranks agree' openmpi 4 $route job 4000000
        job 2000000 'Integrity check passed' openmpi 2 $route NPopenmpi -i -n 3 -u 1048576 -o /dev/null
        job 4000000 'the sum is right' openmpi 2 $route /usr/bin/python3 sum.py
        killed_job rank openmpi 2 $route job
        killed_job daemon openmpi 2 $route job
    }
done
# libfabric's own cache, beside our watch on the same memory.
for monitor in memhooks userfaultfd; do
    job 24000000 '^2 ranks agree' openmpi 2 --mca pml cm --mca osc pt2pt -x FI_MR_CACHE_MAX_COUNT=1024 \
        -x FI_MR_CACHE_MONITOR=$monitor job 4000000
done

if wanted "every rank reports, on the other host too"; then
    openmpi 2 job 100000
    within "$work/on" a mpxyd run --report -- "${launch[@]}" >"$work/client.log" 2>&1 || fail "the job"
    [ "$(grep -cE '^mpxyd: job\[[0-9]+\] posted [0-9]{6,} bytes' "$work/client.log")" -eq 2 ] || fail "not two reports"
fi

contained_jobs mpich 4 MPIR_CVAR_NOLOCAL=1 contained mpich-job
finish
