#!/usr/bin/env bash
# Debian's uDAPL test programs on Soft-RoCE: through two daemons, and against stock providers.
# needs: dapl2-utils libibverbs-dev gcc qemu-system-x86 busybox-static cpio kmod iproute2 rdma-core ibverbs-providers
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"
# shellcheck source=dat-lib.sh
source "$root/tests/suites/dat-lib.sh"

if [ "${1:-}" != --inside ]; then
    need_programs dtest dapltest qemu-system-x86_64 cc
    cc -Wall -Wextra -Werror -shared -fPIC -o "$work/ucm-shim.so" "$root/tests/vm/ucm-shim.c" \
        -ldl -Wl,--no-as-needed -libverbs
    RXE_OUT=$work RXE_TIMEOUT=${RXE_TIMEOUT:-440} "$root/tests/vm/rxe-vm" "$(printf '%q ' \
        env "MPXYD_BIN_DIR=$bin_dir" "$root/tests/suites/dat-verbs.sh" --inside)"
    exit
fi

host=192.0.2.1
ip address add 192.0.2.2/24 dev eth0
start_daemon far fabric=verbs listen=$host:7468 allow_scm=1
start_daemon near fabric=verbs listen=192.0.2.2:7468 allow_scm=1

exchange() { run_dtest "-b 4096 -B 10" "RCV RDMA read buffer contains"; }

exchange_and_transact() {
    exchange
    start_dapltest
    run_transactions 5
    end_dapltest
}

# dtest names a ucm peer by its LID alone, and this one means the far daemon's own host.
export UCM_SHIM_LID=$((0x0201))

step "a stock ucm server, our client"
stock server ucm "$RXE_OUT/ucm-shim.so"
through client far ucm
exchange

step "our server, a stock ucm client"
through server far ucm
stock client ucm "$RXE_OUT/ucm-shim.so"
exchange

step "both ends through mpxyd"
through server far mcm
through client near mcm
exchange_and_transact

step "our server, a stock scm client"
through server far scm
stock client scm
exchange_and_transact

step "a stock scm server, our client"
stock server scm
through client far scm
exchange_and_transact

step "passed"
