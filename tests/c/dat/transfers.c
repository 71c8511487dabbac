/* Regions, their protection, and receives on queues that change. */
#include "rig.h"

#include <sys/wait.h>
#include <unistd.h>

#define ALL DAT_MEM_PRIV_ALL_FLAG

static void write_and_wait(const struct rig *rig, struct memory *from, struct memory *to)
{
    OK(dat_ep_post_rdma_write(rig->active.ep, 1, &from->local, cookie(0), &to->remote, 0));
    CHECK(DONE(rig->active.transfers).status == DAT_DTO_SUCCESS);
}

static int goes_deep(int levels)
{
    volatile char frame[4096] = {1};
    return levels == 0 ? 0 : goes_deep(levels - 1) + frame[0];
}

static void heap_static_and_stack_are_targets_across_a_fork(struct rig *rig)
{
    static const char text[5000] = "read-only memory can be a source";
    static char in_data[5000] = {1};
    char on_stack[5000], *on_heap = malloc(5000), *places[] = {in_data, on_stack, on_heap};
    struct memory source = new_memory(rig, (void *)text, 5000, DAT_MEM_PRIV_LOCAL_READ_FLAG);
    connect_rig(rig);
    for (int i = 0, status; i < 3; i++) {
        memset(places[i], 7, 5000);
        struct memory target = new_memory(rig, places[i], 5000, ALL);
        if (fork() == 0) {
            int inherited = places[i][4999] == 7;
            memset(places[i], 8, 5000);
            _exit(!inherited);
        }
        CHECK(wait(&status) > 0 && status == 0 && places[i][0] == 7 && places[i][4999] == 7);
        CHECK(goes_deep(100 * (i + 1)) == 100 * (i + 1));
        write_and_wait(rig, &source, &target);
        OK(dat_lmr_free(target.lmr));
        CHECK(memcmp(places[i], text, 5000) == 0);
    }
    free(on_heap);
}

static void a_region_made_from_another(struct rig *rig)
{
    static char from[300] = "abc", to[300];
    struct memory source = new_memory(rig, from, 300, ALL), first = new_memory(rig, to, 300, ALL);
    struct memory second = first;
    DAT_LMR_PARAM param;
    OK(dat_lmr_create(rig->ia, DAT_MEM_TYPE_LMR, (DAT_REGION_DESCRIPTION){.for_lmr_handle = first.lmr},
                      0, rig->pz, ALL, DAT_VA_TYPE_VA, &second.lmr, NULL, NULL, NULL, NULL));
    OK(dat_lmr_query(second.lmr, DAT_LMR_FIELD_ALL, &param));
    CHECK(param.registered_address == (uintptr_t)to && param.registered_size == 300);
    second.remote.rmr_context = param.rmr_context;
    OK(dat_lmr_free(first.lmr));
    connect_rig(rig);
    write_and_wait(rig, &source, &second);
    OK(dat_lmr_sync_rdma_write(rig->ia, &second.local, 1));
    CHECK(strcmp(to, "abc") == 0);
}

static void protection(struct rig *rig)
{
    static char bytes[64];
    struct memory open = new_memory(rig, bytes, 32, ALL);
    struct memory shut = new_memory(rig, bytes + 32, 32, DAT_MEM_PRIV_READ_FLAG);
    DAT_LMR_TRIPLET too_long = open.local, five[5];
    too_long.segment_length++;
    for (int i = 0; i < 5; i++)
        five[i] = open.local;
    connect_rig(rig);
    GIVES(dat_ep_post_send(rig->active.ep, 1, &too_long, cookie(0), 0), DAT_INVALID_PARAMETER);
    GIVES(dat_ep_post_send(rig->active.ep, 5, five, cookie(0), 0), DAT_INVALID_PARAMETER);
    GIVES(dat_ep_post_recv(rig->active.ep, 1, &shut.local, cookie(0), 0), DAT_PRIVILEGES_VIOLATION);
    OK(dat_ep_post_rdma_write(rig->active.ep, 1, &open.local, cookie(3), &shut.remote,
                              DAT_COMPLETION_SUPPRESS_FLAG));
    DAT_DTO_COMPLETION_EVENT_DATA done = DONE(rig->active.transfers);
    CHECK(done.status == DAT_DTO_ERR_REMOTE_ACCESS && done.user_cookie.as_64 == 3);
    NEXT(rig->active.connections, DAT_CONNECTION_EVENT_BROKEN);
}

static void a_suppressed_atomic_still_stores_its_result(struct rig *rig)
{
    static uint64_t counter = 40, first, second;
    struct memory at = new_memory(rig, &counter, 8, ALL);
    struct memory one = new_memory(rig, &first, 8, ALL), two = new_memory(rig, &second, 8, ALL);
    connect_rig(rig);
    OK(dat_ib_post_fetch_and_add(rig->active.ep, 2, &one.local, cookie(1), &at.remote,
                                 DAT_COMPLETION_SUPPRESS_FLAG));
    OK(dat_ib_post_cmp_and_swap(rig->active.ep, 42, 7, &two.local, cookie(2), &at.remote, 0));
    DAT_EVENT event = NEXT(rig->active.transfers, DAT_IB_DTO_EVENT);
    CHECK(event.event_data.dto_completion_event_data.user_cookie.as_64 == 2);
    CHECK(first == 40 && second == 42 && counter == 7);
}

static void send_and_expect(const struct rig *rig, uint64_t receive)
{
    OK(dat_ep_post_send(rig->active.ep, 0, NULL, cookie(0), 0));
    DAT_DTO_COMPLETION_EVENT_DATA done = DONE(rig->passive.transfers);
    CHECK(done.status == DAT_DTO_SUCCESS && done.user_cookie.as_64 == receive);
    CHECK(done.ep_handle == rig->passive.ep && done.operation == DAT_DTO_RECEIVE);
}

static void receives_outlive_changes_to_an_idle_endpoint(struct rig *rig)
{
    static char bytes[16];
    struct memory doomed = new_memory(rig, bytes, 8, ALL), kept = new_memory(rig, bytes + 8, 8, ALL);
    DAT_EP_PARAM deeper = {.ep_attr.max_recv_dtos = 600};
    DAT_COUNT posted, span;
    OK(dat_ep_post_recv(rig->passive.ep, 1, &doomed.local, cookie(1), 0));
    OK(dat_ep_post_recv(rig->passive.ep, 1, &kept.local, cookie(2), 0));
    OK(dat_ep_modify(rig->passive.ep, DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS, &deeper));
    OK(dat_lmr_free(doomed.lmr));
    CHECK(DONE(rig->passive.transfers).status == DAT_DTO_ERR_FLUSHED);
    for (int i = 1; i < 600; i++)
        OK(dat_ep_post_recv(rig->passive.ep, 0, NULL, cookie(3), 0));
    OK(dat_ep_recv_query(rig->passive.ep, &posted, &span));
    CHECK(posted == 600);
    connect_rig(rig);
    GIVES(dat_lmr_free(kept.lmr), DAT_INVALID_STATE);
    send_and_expect(rig, 2);
    OK(dat_lmr_free(kept.lmr));
}

static void a_shared_receive_queue_grows(struct rig *rig)
{
    DAT_SRQ_ATTR attributes = {.max_recv_dtos = 2, .max_recv_iov = 1};
    DAT_SRQ_HANDLE srq;
    DAT_SRQ_PARAM param;
    struct end *end = &rig->passive;
    OK(dat_srq_create(rig->ia, rig->pz, &attributes, &srq));
    OK(dat_ep_create_with_srq(rig->ia, rig->pz, end->transfers, NULL, end->connections, srq, NULL,
                              &end->ep));
    for (int i = 0; i < 1100; i++) {
        if (i == 2)
            OK(dat_srq_resize(srq, 1100));
        OK(dat_srq_post_recv(srq, 0, NULL, cookie(i)));
    }
    connect_rig(rig);
    send_and_expect(rig, 0);
    OK(dat_srq_query(srq, DAT_SRQ_FIELD_ALL, &param));
    CHECK(param.max_recv_dtos == 1100 && param.available_dto_count == 1099);
    GIVES(dat_srq_free(srq), DAT_INVALID_STATE);
    OK(dat_ep_free(end->ep));
    OK(dat_srq_free(srq));
}

const struct test transfer_tests[] = {
    TEST(heap_static_and_stack_are_targets_across_a_fork),
    TEST(a_region_made_from_another),
    TEST(protection),
    TEST(a_suppressed_atomic_still_stores_its_result),
    TEST(receives_outlive_changes_to_an_idle_endpoint),
    TEST(a_shared_receive_queue_grows),
    {0},
};
