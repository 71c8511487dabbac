/* Queue pairs that pair by number, datagrams, bare ids, and structs of the first release's sizes.
 * numbers SOCKET */
#include "pair.h"

#include <semaphore.h>
#include <stddef.h>

static struct mpxy_qp_state state_of(const struct side *side, uint32_t qp)
{
    struct mpxy_qp_state state = MPXY_NEW(mpxy_qp_state);
    OK(mpxy_qp_query(side->client, qp, &state));
    return state;
}

static void receive_into(const struct side *side, const struct mpxy_region *region)
{
    struct mpxy_segment all = {region->id, region->len, 0};
    struct mpxy_receive receive = MPXY_NEW(mpxy_receive, .qp = side->qp, .segments = &all, .segment_count = 1);
    OK(mpxy_post_receive(side->client, &receive, 1, NULL));
}

static void wake(void *semaphore) { OK(sem_post(semaphore)); }

static void pairs_by_number(struct side *a, struct side *b, const struct mpxy_region *near,
                            const struct mpxy_region *far)
{
    sem_t fired;
    make_qp(a, 0);
    make_qp(b, 0);
    struct mpxy_qp_attributes to_b = MPXY_NEW(mpxy_qp_attributes, .peer = state_of(b, b->qp).address);
    struct mpxy_qp_attributes to_a =
        MPXY_NEW(mpxy_qp_attributes, .peer = state_of(a, a->qp).address, .denied = MPXY_REMOTE_WRITE);
    OK(mpxy_qp_pair(a->client, a->qp, &to_b));
    GIVES(mpxy_qp_modify(b->client, b->qp, MPXY_STATE_READY_TO_SEND, &to_a), MPXY_EINVAL);
    OK(mpxy_qp_modify(b->client, b->qp, MPXY_STATE_READY_TO_RECEIVE, &to_a));
    await(a, MPXY_EVENT_ESTABLISHED);
    await(b, MPXY_EVENT_ESTABLISHED);
    GIVES(state_of(b, b->qp).verbs_state, MPXY_STATE_READY_TO_RECEIVE);

    struct mpxy_segment parts[16];
    for (int i = 0; i < 16; i++)
        parts[i] = (struct mpxy_segment){near->id, 1, 15 - i};
    memcpy(near->addr, "0123456789abcdef", 16);
    struct mpxy_work work = MPXY_NEW(mpxy_work, .qp = a->qp, .op = MPXY_OP_SEND_IMM, .immediate = 99,
                                     .flags = MPXY_SOLICITED, .segments = parts, .segment_count = 16);
    OK(sem_init(&fired, 0, 0));
    OK(mpxy_queue_arm(b->client, b->queue, MPXY_ARM_SOLICITED, wake, &fired));
    receive_into(b, far);
    OK(mpxy_post(a->client, &work, 1, NULL));
    OK(sem_wait(&fired));
    struct mpxy_event event = await(b, MPXY_EVENT_COMPLETION);
    HOLDS(event.value == 99 && event.flags == (MPXY_WITH_IMMEDIATE | MPXY_WAS_SOLICITED));
    HOLDS(event.len == 16 && memcmp(far->addr, "fedcba9876543210", 16) == 0);
    GIVES(await(a, MPXY_EVENT_COMPLETION).op, MPXY_OP_SEND);

    parts[0] = (struct mpxy_segment){near->id, 8, 0};
    work = (struct mpxy_work)MPXY_NEW(mpxy_work, .qp = a->qp, .op = MPXY_OP_FETCH_ADD, .segments = parts,
                                      .segment_count = 1, .remote_addr = (uintptr_t)far->addr,
                                      .remote_key = far->key);
    OK(mpxy_post(a->client, &work, 1, NULL));
    GIVES(await(a, MPXY_EVENT_COMPLETION).status, MPXY_STATUS_SUCCESS);
    HOLDS(memcmp(near->addr, "fedcba98", 8) == 0);

    work.op = MPXY_OP_WRITE;
    OK(mpxy_post(a->client, &work, 1, NULL));
    HOLDS(await(a, MPXY_EVENT_COMPLETION).status != MPXY_STATUS_SUCCESS);
    GIVES(state_of(a, a->qp).verbs_state, MPXY_STATE_ERROR);
    await(a, MPXY_EVENT_ENDED);
    await(b, MPXY_EVENT_ENDED);
}

static void datagrams(struct side *a, struct side *b, const struct mpxy_region *far)
{
    for (struct side **side = (struct side *[]){a, b, NULL}; *side; side++) {
        struct mpxy_qp_options options =
            MPXY_NEW(mpxy_qp_options, .queue = (*side)->queue, .transport = MPXY_DATAGRAM, .qkey = 7);
        OK(mpxy_qp_create((*side)->client, (*side)->domain, &options, &(*side)->qp));
    }
    struct mpxy_address from = state_of(a, a->qp).address, to = state_of(b, b->qp).address;
    struct mpxy_work work =
        MPXY_NEW(mpxy_work, .qp = a->qp, .inline_data = "hello", .inline_len = 6, .remote_key = 7);
    GIVES(mpxy_post(a->client, &work, 1, NULL), MPXY_EINVAL);
    work.destination = &to;
    receive_into(b, far);
    OK(mpxy_post(a->client, &work, 1, NULL));
    GIVES(await(a, MPXY_EVENT_COMPLETION).status, MPXY_STATUS_SUCCESS);
    struct mpxy_event event = await(b, MPXY_EVENT_COMPLETION);
    HOLDS(event.len == MPXY_DATAGRAM_HEADER + 6 && memcmp(&event.source, &from, sizeof from) == 0);
    HOLDS(strcmp((char *)far->addr + MPXY_DATAGRAM_HEADER, "hello") == 0);

    receive_into(b, far);
    GIVES(mpxy_revoke(b->client, far->id), 0);
    OK(mpxy_post(a->client, &work, 1, NULL));
    await(a, MPXY_EVENT_COMPLETION);
    GIVES(await(b, MPXY_EVENT_COMPLETION).status, MPXY_STATUS_LOCAL_PROTECTION);
}

static void ids(const struct side *a, const struct side *b)
{
    uint8_t long_data[224];
    uint16_t service = 0;
    uint32_t listener, active, passive;
    struct mpxy_peer peer = MPXY_NEW(mpxy_peer);
    struct mpxy_connect_options options =
        MPXY_NEW(mpxy_connect_options, .timeout_ms = PATIENCE, .private_data = long_data, .private_len = 224);
    memset(long_data, 3, sizeof long_data);
    OK(mpxy_id_listen(b->client, &service, b->queue, &listener));
    OK(mpxy_id_create(a->client, a->queue, &active));
    OK(mpxy_id_create(b->client, b->queue, &passive));
    OK(mpxy_connect(a->client, active, b->info.listen, service, &options));
    uint32_t waiting = await(b, MPXY_EVENT_REQUEST).request;
    OK(mpxy_request_query(b->client, waiting, &peer));
    HOLDS(peer.private_len == 224 && memcmp(peer.id_private_data, long_data, 224) == 0);
    HOLDS(peer.vouched && peer.uid == getuid() && strcmp(peer.user, a->info.user) == 0);
    OK(mpxy_accept(b->client, waiting, passive, long_data, 200));
    GIVES(await(a, MPXY_EVENT_REPLIED).qp, active);
    OK(mpxy_id_query_reply(a->client, active, &peer));
    HOLDS(peer.private_len == 200 && peer.id_private_data[199] == 3);
    OK(mpxy_id_ready(a->client, active));
    await(a, MPXY_EVENT_ESTABLISHED);
    await(b, MPXY_EVENT_ESTABLISHED);
}

/* A program that was built against the first release passes these sizes, and owns what follows. */
#define AS_RELEASED(type, name, bytes, first_new_field)                                            \
    _Static_assert(offsetof(struct type, first_new_field) == bytes, "a released field has moved"); \
    struct type name;                                                                              \
    memset(&name, 0xee, sizeof name);                                                              \
    memset(&name, 0, bytes);                                                                       \
    name.size = bytes

static void released_structs(struct side *a, struct side *b)
{
    AS_RELEASED(mpxy_info, info, 432, max_datagram);
    AS_RELEASED(mpxy_qp_options, options, 28, transport);
    AS_RELEASED(mpxy_qp_state, state, 600, verbs_state);
    AS_RELEASED(mpxy_peer, peer, 280, vouched);
    AS_RELEASED(mpxy_work, work, 80, destination);
    AS_RELEASED(mpxy_event, event, 56, flags);
    OK(mpxy_query(a->client, &info));
    options.queue = a->queue;
    OK(mpxy_qp_create(a->client, a->domain, &options, &a->qp));
    make_qp(b, 0);
    join(a, b);
    OK(mpxy_wait_connected(a->client, a->qp, 0, &peer));
    OK(mpxy_qp_query(a->client, a->qp, &state));
    work.qp = a->qp, work.op = MPXY_OP_WRITE;
    OK(mpxy_post(a->client, &work, 1, NULL));
    GIVES(mpxy_poll(a->client, a->queue, &event, 56, 1, PATIENCE), 1);
    HOLDS(event.op == MPXY_OP_WRITE && event.status == 0 && state.state == MPXY_QP_CONNECTED);
    HOLDS((info.max_datagram & state.verbs_state & peer.vouched & event.flags) == 0xeeeeeeee);

    OK(mpxy_disconnect(b->client, b->qp, 1));
    GIVES(await(a, MPXY_EVENT_ENDED).error, MPXY_EBROKEN);
    GIVES(state_of(a, a->qp).outcome, MPXY_OUTCOME_ABORTED);
}

int main(int argc, char **argv)
{
    GIVES(argc, 2);
    struct side a = open_side(argv[1], MPXY_STAGED), b = open_side(argv[1], MPXY_STAGED);
    struct mpxy_region near = MPXY_NEW(mpxy_region), far = MPXY_NEW(mpxy_region);
    OK(mpxy_alloc(a.client, a.domain, MPXY_ORDINARY, 4096, MPXY_LOCAL_WRITE, &near));
    OK(mpxy_alloc(b.client, b.domain, MPXY_ORDINARY, 4096, EVERY_RIGHT, &far));
    pairs_by_number(&a, &b, &near, &far);
    datagrams(&a, &b, &far);
    ids(&a, &b);
    released_structs(&a, &b);
    puts("all passed");
    return 0;
}
