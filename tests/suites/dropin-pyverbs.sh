#!/usr/bin/env bash
# rdma-core's own tests under `mpxyd run`. They skip what a device lacks, so the passes are counted.
# needs: iproute2 jq util-linux python3-pyverbs
# shellcheck source=dropin-lib.sh
source "$(dirname "$0")/dropin-lib.sh"
tests=/usr/share/doc/rdma-core/tests
[ -d $tests ] || skip "it needs python3-pyverbs, with its files under /usr/share/doc"
start_hosts

cp -r $tests "$work/home/"
gunzip "$work"/home/tests/*.gz
# The tests of rdma_cm ask sysfs for the device's network interface.
mkdir -p "$work/home/mpxy0/eth0"
sed -i "s|/sys/class/infiniband/{}/device/net/|$work/home/{}/|" "$work/home/tests/base.py"

patience=$((patience * 3))
moving 100000 call /usr/bin/python3 tests/run_tests.py --dev mpxy0 --gid 0 -v
shows client '^OK'
ran=$(sed -nE 's/^Ran ([0-9]+) tests.*/\1/p' "$work/client.log")
skipped=$(sed -nE 's/^OK \(skipped=([0-9]+)\)/\1/p' "$work/client.log")
step "$((ran - skipped)) passed, $skipped skipped"
[ $((ran - skipped)) -ge 75 ] || fail "too few passed"
finish
