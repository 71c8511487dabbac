/* Every operation, with every kind of memory and both landings: operations SOCKET SOCKET */
#include "pair.h"

#include <fcntl.h>

enum { SIZE = 600000 };
enum memory { SHARED, ORDINARY, HEAP, ADOPTED, OWN_MEMFD, KINDS };

static struct mpxy_region make_region(const struct side *side, enum memory kind)
{
    struct mpxy_region region = MPXY_NEW(mpxy_region);
    if (kind == SHARED || kind == ORDINARY) {
        OK(mpxy_alloc(side->client, side->domain, kind == SHARED ? MPXY_SHARED : MPXY_ORDINARY, SIZE,
                      EVERY_RIGHT, &region));
    } else if (kind == HEAP) {
        OK(mpxy_register(side->client, side->domain, malloc(SIZE), SIZE, EVERY_RIGHT, &region));
    } else if (kind == ADOPTED) {
        OK(mpxy_adopt(side->client, side->domain, malloc(SIZE), SIZE, EVERY_RIGHT, &region));
    } else {
        struct mpxy_piece piece = {.len = 1 << 20, .fd = memfd_create("own", MFD_ALLOW_SEALING)};
        OK(ftruncate(piece.fd, piece.len));
        char *at = mmap(NULL, piece.len, PROT_READ | PROT_WRITE, MAP_SHARED, piece.fd, 0);
        GIVES(mpxy_register_pieces(side->client, side->domain, &piece, 1, at + 8, SIZE, 0, &region),
              MPXY_EMEMORY);
        OK(fcntl(piece.fd, F_ADD_SEALS, F_SEAL_SHRINK));
        OK(mpxy_register_pieces(side->client, side->domain, &piece, 1, at + 8, SIZE, EVERY_RIGHT,
                                &region));
        OK(close(piece.fd));
    }
    return region;
}

static void scramble(const struct mpxy_region *region)
{
    static uint32_t seed;
    for (size_t i = 0; i < SIZE; i++)
        ((unsigned char *)region->addr)[i] = (seed = seed * 1664525 + 1013904223) >> 24;
}

static struct mpxy_event perform(const struct side *side, struct mpxy_work *work, uint32_t op)
{
    work->op = op;
    work->id++;
    OK(mpxy_post(side->client, work, 1, NULL));
    struct mpxy_event event = await(side, MPXY_EVENT_COMPLETION);
    HOLDS(event.id == work->id && event.qp == side->qp);
    return event;
}

static void transfer(const struct side *a, const struct side *b, struct mpxy_work *work,
                     uint32_t op, const struct mpxy_region *near, const struct mpxy_region *far)
{
    scramble(op == MPXY_OP_READ ? far : near);
    struct mpxy_event event = perform(a, work, op);
    HOLDS(event.status == MPXY_STATUS_SUCCESS && event.op == op && event.len == SIZE);
    if (op == MPXY_OP_SEND || op == MPXY_OP_WRITE_IMM) {
        event = await(b, MPXY_EVENT_COMPLETION);
        HOLDS(event.status == MPXY_STATUS_SUCCESS && event.len == SIZE && event.qp == b->qp);
        GIVES(event.op, op == MPXY_OP_SEND ? MPXY_OP_RECEIVE : MPXY_OP_RECEIVE_IMM);
        HOLDS(op == MPXY_OP_SEND || event.value == work->immediate);
    }
    HOLDS(memcmp(near->addr, far->addr, SIZE) == 0);
}

static void exercise(struct side *a, struct side *b, enum memory kind, int shares_receives)
{
    struct mpxy_region near = make_region(a, kind), far = make_region(b, kind);
    uint32_t srq = 0;
    if (shares_receives)
        OK(mpxy_srq_create(b->client, b->domain, 4, b->queue, &srq));
    make_qp(a, 0);
    make_qp(b, srq);
    struct mpxy_segment whole = {far.id, SIZE, 0};
    struct mpxy_receive receive = MPXY_NEW(mpxy_receive, .qp = srq ? 0 : b->qp, .srq = srq,
                                           .segments = &whole, .segment_count = 1);
    OK(mpxy_post_receive(b->client, (struct mpxy_receive[]){receive, receive}, 2, NULL));
    GIVES(mpxy_deregister(b->client, far.id), MPXY_EBUSY);
    join(a, b);

    struct mpxy_segment parts[] = {{near.id, 1001, 0}, {near.id, SIZE - 1001, 1001}};
    struct mpxy_work work =
        MPXY_NEW(mpxy_work, .qp = a->qp, .segments = parts, .segment_count = 2, .immediate = 0x1234abcd,
                 .remote_addr = (uintptr_t)far.addr, .remote_key = far.key);
    for (uint32_t op = MPXY_OP_SEND; op <= MPXY_OP_READ; op++)
        transfer(a, b, &work, op, &near, &far);

    uint64_t start = 40;
    work.segment_count = 0;
    work.inline_data = &start;
    work.inline_len = sizeof start;
    GIVES(perform(a, &work, MPXY_OP_WRITE).status, MPXY_STATUS_SUCCESS);
    work.inline_len = 0;
    work.operand = 2;
    GIVES(perform(a, &work, MPXY_OP_FETCH_ADD).value, 40);
    work.expected = 42;
    GIVES(perform(a, &work, MPXY_OP_COMPARE_SWAP).value, 42);
    GIVES(*(uint64_t *)far.addr, 2);

    OK(mpxy_deregister(b->client, far.id));
    GIVES(perform(a, &work, MPXY_OP_FETCH_ADD).status, MPXY_STATUS_REMOTE_ACCESS);
    GIVES(await(a, MPXY_EVENT_ENDED).error, MPXY_EBROKEN);
    await(b, MPXY_EVENT_ENDED);
    OK(mpxy_qp_destroy(a->client, a->qp));
    OK(mpxy_qp_destroy(b->client, b->qp));
    if (srq)
        OK(mpxy_srq_destroy(b->client, srq));
    OK(mpxy_deregister(a->client, near.id));
}

int main(int argc, char **argv)
{
    GIVES(argc, 3);
    for (uint32_t landing = MPXY_STAGED; landing <= MPXY_DIRECT; landing++) {
        struct side a = open_side(argv[1], landing), b = open_side(argv[2], landing);
        for (enum memory kind = SHARED; kind < KINDS; kind++) {
            if (landing == MPXY_DIRECT && (kind == ORDINARY || kind == HEAP))
                continue;
            printf("landing %u, memory %d\n", landing, kind);
            exercise(&a, &b, kind, 0);
            exercise(&a, &b, kind, 1);
        }
        OK(mpxy_domain_destroy(a.client, a.domain));
        mpxy_close(a.client);
        mpxy_close(b.client);
    }
    puts("all passed");
    return 0;
}
