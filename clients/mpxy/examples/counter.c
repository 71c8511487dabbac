// Four clients add to one counter in the server's memory, in batches.
#include "example.h"

enum { SERVICE = 7003, CLIENTS = 4, BATCH = 50, BATCHES = 20 };

static void add(struct session s, const char *target)
{
    uint32_t qp = new_qp(s);
    struct place counter = connect_to(s, qp, target, SERVICE);
    struct mpxy_work batch[BATCH];
    for (int i = 0; i < BATCH; i++)
        batch[i] = (struct mpxy_work)MPXY_NEW(
            mpxy_work, .qp = qp, .op = MPXY_OP_FETCH_ADD, .operand = 1, .remote_addr = counter.addr,
            .remote_key = counter.key, .flags = i < BATCH - 1 ? MPXY_UNSIGNALED : 0);
    uint64_t before = 0;
    for (int i = 0; i < BATCHES; i++) {
        TRY(mpxy_post(s.client, batch, BATCH, NULL));
        before = next_completion(s).value;
    }
    printf("my last addition made it %llu\n", (unsigned long long)before + 1);
    hang_up(s, qp);
}

int main(int argc, char **argv)
{
    struct session s = open_session(MPXY_STAGED);
    if (argc > 1) {
        add(s, argv[1]);
    } else {
        struct mpxy_region region = new_region(s, sizeof(uint64_t), MPXY_REMOTE_ATOMIC);
        offer_region(s, SERVICE, region, CLIENTS);
        printf("the counter is %llu\n", *(unsigned long long *)region.addr);
    }
    mpxy_close(s.client);
    return 0;
}
