// Looks keys up in the server's hash table by RDMA reads alone: key-value DAEMON KEY...
#include "example.h"

enum { SERVICE = 7002, SLOTS = 8 };

struct slot {
    char key[32], value[96];
};

static size_t hash(const char *key)
{
    size_t sum = 0;
    while (*key)
        sum = sum * 31 + (unsigned char)*key++;
    return sum;
}

static void serve(struct session s)
{
    static const struct slot entries[] = {
        {"France", "Paris"}, {"Japan", "Tokyo"}, {"Kenya", "Nairobi"}, {"Peru", "Lima"}};
    struct mpxy_region region = new_region(s, SLOTS * sizeof(struct slot), MPXY_REMOTE_READ);
    struct slot *table = region.addr;
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++) {
        size_t at = hash(entries[i].key) % SLOTS;
        while (table[at].key[0])
            at = (at + 1) % SLOTS;
        table[at] = entries[i];
    }
    offer_region(s, SERVICE, region, 1);
}

static void look_up(struct session s, const char *target, char **keys)
{
    uint32_t qp = new_qp(s);
    struct place table = connect_to(s, qp, target, SERVICE);
    struct mpxy_region region = new_region(s, sizeof(struct slot), MPXY_LOCAL_WRITE);
    struct mpxy_segment segment = {region.id, sizeof(struct slot), 0};
    struct mpxy_work read = MPXY_NEW(mpxy_work, .qp = qp, .op = MPXY_OP_READ, .segments = &segment,
                                     .segment_count = 1, .remote_key = table.key);
    const struct slot *slot = region.addr;
    for (; *keys; keys++) {
        const char *value = "not found";
        for (size_t probe = 0; probe < SLOTS; probe++) {
            read.remote_addr = table.addr + (hash(*keys) + probe) % SLOTS * sizeof *slot;
            TRY(mpxy_post(s.client, &read, 1, NULL));
            next_completion(s);
            if (!slot->key[0])
                break;
            if (strncmp(slot->key, *keys, sizeof slot->key) == 0) {
                value = slot->value;
                break;
            }
        }
        printf("%s: %.*s\n", *keys, (int)sizeof slot->value, value);
    }
    hang_up(s, qp);
}

int main(int argc, char **argv)
{
    struct session s = open_session(MPXY_DIRECT);
    if (argc > 1)
        look_up(s, argv[1], argv + 2);
    else
        serve(s);
    mpxy_close(s.client);
    return 0;
}
