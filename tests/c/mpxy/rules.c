/* The rules that mpxy.h states: errors, sized structs, waiting, threads and fork. rules SOCKET */
#include "pair.h"

#include <poll.h>
#include <pthread.h>
#include <sys/wait.h>

static void errors_say_why(const struct side *a)
{
    struct mpxy_open_options nowhere = MPXY_NEW(mpxy_open_options, .socket = "no-such.sock");
    struct mpxy_region unsized = {0}, region = MPXY_NEW(mpxy_region);
    struct mpxy_client *client;
    GIVES(mpxy_open(&nowhere, &client), MPXY_ENODAEMON);
    HOLDS(strstr(mpxy_last_error(), "no-such.sock"));
    HOLDS(strcmp(mpxy_strerror(MPXY_ENODAEMON), "no daemon") == 0);
    HOLDS(strstr(mpxy_strstatus(MPXY_STATUS_REMOTE_ACCESS), "wrong key"));
    GIVES(mpxy_check(NULL), MPXY_EINVAL);
    GIVES(mpxy_queue_create(a->client, NULL), MPXY_EINVAL);
    GIVES(mpxy_qp_destroy(a->client, 12345), MPXY_EINVAL);
    GIVES(mpxy_post(a->client, NULL, 1, NULL), MPXY_EINVAL);
    GIVES(mpxy_connect(a->client, a->qp, "127.0.0.1:port", 1, NULL), MPXY_EINVAL);
    GIVES(mpxy_alloc(a->client, a->domain, MPXY_SHARED, 1, 0, &unsized), MPXY_EINVAL);
    HOLDS(mpxy_alloc(a->client, a->domain, MPXY_SHARED, SIZE_MAX, 0, &region) < 0);
    GIVES(mpxy_register(a->client, a->domain, (void *)4096, 1, 0, &region), MPXY_EMEMORY);
    GIVES(mpxy_adopt(a->client, a->domain, "read-only", 9, 0, &region), MPXY_EMEMORY);
}

static void capabilities_and_paths(const struct side *a, const char *socket)
{
    struct mpxy_path path = MPXY_NEW(mpxy_path);
    struct mpxy_open_options options = MPXY_NEW(mpxy_open_options, .socket = socket, .path = &path);
    struct mpxy_info info = MPXY_NEW(mpxy_info);
    struct mpxy_client *client;
    uint32_t always = MPXY_CAP_READ | MPXY_CAP_ATOMIC | MPXY_CAP_SRQ;
    GIVES(mpxy_api_version(), MPXY_API_VERSION);
    HOLDS((a->info.capabilities & always) == always && strcmp(a->info.socket, socket) == 0);
    OK(mpxy_default_path(&path));
    path.mtu = 2;
    OK(mpxy_open(&options, &client));
    OK(mpxy_query(client, &info));
    GIVES(info.mtu, 512);
    mpxy_close(client);
}

static void a_reject_carries_data(const struct side *a, const struct side *b)
{
    struct mpxy_qp_state state = MPXY_NEW(mpxy_qp_state);
    OK(mpxy_reject(b->client, request(a, b), "full", 5));
    GIVES(mpxy_wait_connected(a->client, a->qp, PATIENCE, NULL), MPXY_ECONNECT);
    GIVES(await(a, MPXY_EVENT_ENDED).error, MPXY_ECONNECT);
    OK(mpxy_qp_query(a->client, a->qp, &state));
    HOLDS(state.state == MPXY_QP_ENDED && state.outcome == MPXY_OUTCOME_REJECTED);
    HOLDS(strcmp((char *)state.private_data, "full") == 0 && strstr(state.message, "failed while"));
}

/* As a program built against a later header would pass them. */
static void longer_structs_and_partial_batches(const struct side *a)
{
    struct {
        struct mpxy_work work;
        uint64_t later;
    } batch[300] = {0};
    struct {
        struct mpxy_event event;
        uint64_t later;
    } taken[2] = {{.later = 1}, {.later = 1}};
    size_t posted;
    for (int i = 0; i < 300; i++)
        batch[i].work = (struct mpxy_work){.size = sizeof *batch, .qp = a->qp, .id = i, .op = MPXY_OP_WRITE};
    batch[40].later = 1;
    GIVES(mpxy_post(a->client, &batch[0].work, 300, &posted), MPXY_EUNSUPPORTED);
    GIVES(posted, 40);
    GIVES(mpxy_post(a->client, &batch[41].work, 259, &posted), MPXY_EFULL);
    GIVES(posted, 256 - 40);
    OK(mpxy_wait_any(a->client, &a->queue, 1, 256, PATIENCE));
    GIVES(mpxy_poll(a->client, a->queue, &taken[0].event, sizeof *taken, 2, 0), 2);
    HOLDS(taken[1].event.id == 1 && taken[1].later == 0);
    while (mpxy_queue_len(a->client, a->queue) > 0)
        GIVES(await(a, MPXY_EVENT_COMPLETION).status, MPXY_STATUS_SUCCESS);
}

static void a_descriptor_follows_its_queue(const struct side *a)
{
    struct pollfd watched = {mpxy_queue_fd(a->client, a->queue), POLLIN, 0};
    struct mpxy_work nothing = MPXY_NEW(mpxy_work, .qp = a->qp, .op = MPXY_OP_WRITE);
    struct mpxy_event event;
    GIVES(mpxy_poll(a->client, a->queue, &event, sizeof event, 1, 1), 0);
    GIVES(poll(&watched, 1, 0), 0);
    OK(mpxy_post(a->client, &nothing, 1, NULL));
    GIVES(poll(&watched, 1, PATIENCE), 1);
    await(a, MPXY_EVENT_COMPLETION);
    GIVES(poll(&watched, 1, 0), 0);
    OK(mpxy_queue_notify(a->client, a->queue, 77));
    GIVES(await(a, MPXY_EVENT_USER).id, 77);
}

static struct mpxy_region counter = MPXY_NEW(mpxy_region);

static void *add(void *shared)
{
    const struct side *a = shared;
    struct mpxy_work work = MPXY_NEW(mpxy_work, .qp = a->qp, .op = MPXY_OP_FETCH_ADD, .operand = 1,
                                     .remote_addr = (uintptr_t)counter.addr, .remote_key = counter.key);
    for (int i = 0; i < 200; i++) {
        OK(mpxy_post(a->client, &work, 1, NULL));
        GIVES(await(a, MPXY_EVENT_COMPLETION).status, MPXY_STATUS_SUCCESS);
    }
    return NULL;
}

static void threads_share_everything(struct side *a, const struct side *b)
{
    pthread_t threads[4];
    OK(mpxy_alloc(b->client, b->domain, MPXY_SHARED, 8, MPXY_REMOTE_ATOMIC, &counter));
    for (int i = 0; i < 4; i++)
        OK(pthread_create(&threads[i], NULL, add, a));
    for (int i = 0; i < 4; i++)
        OK(pthread_join(threads[i], NULL));
    GIVES(*(uint64_t *)counter.addr, 800);
}

static void a_child_is_kept_apart(struct side *a, const struct side *b, const char *socket)
{
    int status;
    if (fork() == 0) {
        GIVES(mpxy_disconnect(a->client, a->qp, 1), MPXY_EFORKED);
        mpxy_close(a->client);
        mpxy_close(b->client);
        mpxy_close(open_side(socket, MPXY_STAGED).client);
        _exit(0);
    }
    HOLDS(wait(&status) > 0 && status == 0);
    add(a);
    GIVES(*(uint64_t *)counter.addr, 1000);
}

int main(int argc, char **argv)
{
    GIVES(argc, 2);
    struct side a = open_side(argv[1], MPXY_STAGED), b = open_side(argv[1], MPXY_STAGED);
    make_qp(&a, 0);
    make_qp(&b, 0);
    errors_say_why(&a);
    capabilities_and_paths(&a, argv[1]);
    a_reject_carries_data(&a, &b);
    join(&a, &b);
    longer_structs_and_partial_batches(&a);
    a_descriptor_follows_its_queue(&a);
    threads_share_everything(&a, &b);
    a_child_is_kept_apart(&a, &b, argv[1]);
    OK(mpxy_disconnect(a.client, a.qp, 0));
    GIVES(await(&b, MPXY_EVENT_ENDED).error, MPXY_EDISCONNECTED);
    mpxy_close(a.client);
    mpxy_close(b.client);
    puts("all passed");
    return 0;
}
