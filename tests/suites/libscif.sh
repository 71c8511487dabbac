#!/usr/bin/env bash
# needs: binutils
# Our libscif.so.0 has the name, the calls and the symbol version that programs built against
# Intel's ask for, whether Cargo or link.sh made it. The system tests check what the calls do.
# shellcheck source=tests/suites/lib.sh
. "$(dirname "$0")/lib.sh"
need_programs cc readelf

calls=(accept bind close connect fence_mark fence_signal fence_wait get_nodeIDs listen mmap munmap
    open poll readfrom recv register send unregister vreadfrom vwriteto writeto)
printf 'scif_%s@@SCIF_0.0\n' "${calls[@]}" | sort >"$work/expected"

cat >"$work/client.c" <<'C'
#include <errno.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>

struct id { uint16_t node, port; };
int scif_get_nodeIDs(uint16_t *, int, uint16_t *), scif_open(void), scif_close(int);
int scif_bind(int, uint16_t), scif_listen(int, int), scif_connect(int, struct id *);
int scif_accept(int, struct id *, int *, int), scif_send(int, void *, int, int);
int scif_poll(struct pollfd *, unsigned, long), scif_fence_mark(int, int, int *);
int scif_fence_wait(int, int), scif_fence_signal(int, long, uint64_t, long, uint64_t, int);
int scif_readfrom(int, long, size_t, long, int);
long scif_register(int, void *, size_t, long, int, int);

#define CHECK(that) if (!(that)) return fprintf(stderr, "not so: %s\n", #that), 1

int main(void)
{
    static _Alignas(4096) uint64_t page[512];
    struct id daemon = {0, 68}, peer;
    uint16_t self;
    int listener = scif_open(), op = scif_open(), port = scif_bind(listener, 0), ev, tx, mark;
    struct pollfd waiting = {.fd = listener, .events = POLLIN};

    CHECK(scif_get_nodeIDs(NULL, 0, &self) == 2 && self == 1);
    CHECK(port >= 1088 && scif_listen(listener, 2) == 0 && scif_connect(op, &daemon) > port);
    CHECK(scif_poll(&waiting, 1, 0) == 0);
    CHECK(scif_accept(listener, &peer, &ev, 0) == -1 && errno == EAGAIN);
    CHECK(scif_send(op, &port, 4, 1) == 4 && scif_poll(&waiting, 1, -1) == 1);
    CHECK(scif_accept(listener, &peer, &ev, 1) == 0 && scif_accept(listener, &peer, &tx, 1) == 0);
    CHECK(scif_poll(&waiting, 1, 0) == 0 && scif_close(listener) == 0);
    long window = scif_register(tx, page, sizeof page, 0, 3, 0);
    CHECK(window > 0 && scif_readfrom(tx, window, 8, 0, 0) == -1 && errno == ENXIO);
    CHECK(scif_fence_mark(tx, 1, &mark) == 0 && scif_fence_wait(tx, mark) == 0);
    CHECK(scif_fence_signal(tx, window + 8, 7, 0, 0, 0x11) == 0 && page[1] == 7);
    CHECK(scif_close(op) == 0 && scif_close(tx) == 0 && scif_close(ev) == 0);
    CHECK(scif_close(ev) == -1 && errno == EBADF);
    return 0;
}
C

mkdir "$work/cargo"
cp "$bin_dir/libmpxy_scif.so" "$work/cargo/libscif.so.0"
"$root/clients/scif/link.sh" "$bin_dir" "$work/script"
start_daemon a

for maker in cargo script; do
    step "the library from $maker"
    library=$work/$maker/libscif.so.0
    [[ $(readelf -d "$library") == *'soname: [libscif.so.0]'* ]] || fail "its soname"
    readelf -W --dyn-syms "$library" | awk '$4 == "FUNC" && $7 != "UND" { print $8 }' | sort |
        diff "$work/expected" - || fail "its symbols"
    cc -Wall -Wextra -Werror -o "$work/client" "$work/client.c" "$library"
    LD_LIBRARY_PATH=$work/$maker MPXYD_SOCKET=$(socket_of a) within "$work/client" || fail "its calls"
done
