#!/usr/bin/env bash
# libfabric, UCX, Open MPI and fio under `mpxyd run`. ONLY=REGEX picks runs.
# needs: iproute2 jq util-linux gcc libfabric-bin ucx-utils openmpi-bin libopenmpi-dev netpipe-openmpi
# needs: python3-mpi4py python3-numpy fio
# shellcheck source=dropin-lib.sh
source "$(dirname "$0")/dropin-lib.sh"
need_programs fi_pingpong ucx_perftest mpirun mpicc NPopenmpi fio
start_hosts
start_remote_shell
CC=mpicc compile job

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

cat >"$work/home/sum.py" <<'PYTHON'
import numpy
from mpi4py import MPI
mine = numpy.arange(500_000) * (MPI.COMM_WORLD.rank + 1)
total = numpy.empty_like(mine)
MPI.COMM_WORLD.Allreduce(mine, total)
assert (total == numpy.arange(500_000) * 3).all()
print("the sum is right")
PYTHON

# With no flag the route is UCX. The other is libfabric.
for route in '' '--mca pml cm'; do
    # shellcheck disable=SC2086
    {
        job 48000000 '^4 ranks agree' 4 $route job 4000000
        job 2000000 'Integrity check passed' 2 $route NPopenmpi -i -n 3 -u 1048576 -o /dev/null
        job 4000000 'the sum is right' 2 $route /usr/bin/python3 sum.py
    }
    if wanted "a killed rank ends the job $route"; then
        # shellcheck disable=SC2086
        ! (mpirun_on 2 $route job 100000 die) 2>/dev/null || fail "the job succeeded"
        shows client 'signal 9'
    fi
done
# libfabric's own cache, beside our watch on the same calls.
job 24000000 '^2 ranks agree' 2 --mca pml cm --mca osc pt2pt -x FI_MR_CACHE_MAX_COUNT=1024 job 4000000
finish
