/* Any thread may make any call at any time: every pair of calls, from two threads, on the same
 * objects. A call may be refused. The client must live, every request that was taken must end
 * exactly once, and nothing may be left that cannot be freed. threads SOCKET */
#include "pair.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

/* A thread repeats its call until the other has made its own, but no more often than this. */
enum { MOST_REPEATS = 200, IDLE_SERVICE = SERVICE + 1, OWN_SERVICE };

static struct side a, b;
static struct mpxy_client *c;
static struct mpxy_region far = MPXY_NEW(mpxy_region);
static struct mpxy_address nobody;
static int memfd;

/* What the calls of one round work on. The spare ones have no user, so they can be destroyed. */
static struct mpxy_region region;
static uint32_t spare_domain, spare_queue, srq, idle_qp, datagram_qp, id, listener, waiting;
static atomic_int posted, completed, callbacks;

static void call_back(void *counter) { ++*(atomic_int *)counter; }

static int post_to(uint32_t qp, uint32_t op, const struct mpxy_address *destination)
{
    struct mpxy_segment segment = {region.id, 64, 0};
    struct mpxy_work work =
        MPXY_NEW(mpxy_work, .qp = qp, .op = op, .segments = &segment, .segment_count = 1,
                 .destination = destination, .remote_addr = (uintptr_t)far.addr, .remote_key = far.key);
    size_t taken;
    int result = mpxy_post(c, (struct mpxy_work[]){work, work}, 2, &taken);
    posted += taken;
    return result;
}

static int receive_on(uint32_t qp, uint32_t shared)
{
    struct mpxy_segment segment = {region.id, 128, 128};
    struct mpxy_receive receive =
        MPXY_NEW(mpxy_receive, .qp = qp, .srq = shared, .segments = &segment, .segment_count = 1);
    int result = mpxy_post_receive(c, &receive, 1, NULL);
    posted += result == 0;
    return result;
}

static int take(uint32_t queue, int timeout)
{
    struct mpxy_event events[20];
    int count = mpxy_poll(c, queue, events, sizeof *events, 20, timeout);
    for (int i = 0; i < count; i++)
        completed += events[i].kind == MPXY_EVENT_COMPLETION;
    return count;
}

static int new_qp(uint32_t domain, uint32_t queue, uint32_t shared, uint32_t transport, uint32_t *qp)
{
    struct mpxy_qp_options options =
        MPXY_NEW(mpxy_qp_options, .queue = queue, .srq = shared, .transport = transport);
    return mpxy_qp_create(c, domain, &options, qp);
}

/* What a call has created is its own, so freeing it must succeed. */
#define THEN(create, free) ((result = (create)) < 0 ? result : (OK(free), 0))
#define CALLS(X)                                                                                   \
    X(check, mpxy_check(c))                                                                        \
    X(query, mpxy_query(c, &info))                                                                 \
    X(domain_create, THEN(mpxy_domain_create(c, MPXY_STAGED, &made), mpxy_domain_destroy(c, made))) \
    X(domain_destroy, mpxy_domain_destroy(c, spare_domain))                                        \
    X(alloc, THEN(mpxy_alloc(c, spare_domain, MPXY_SHARED, 1, 0, &memory), mpxy_deregister(c, memory.id))) \
    X(register, THEN(mpxy_register(c, spare_domain, &made, 4, 1, &memory), mpxy_deregister(c, memory.id))) \
    X(adopt, THEN(mpxy_adopt(c, spare_domain, page, 4096, 1, &memory), mpxy_deregister(c, memory.id))) \
    X(register_pieces, THEN(mpxy_register_pieces(c, spare_domain, &piece, 1, page, 1, 0, &memory), \
                            mpxy_deregister(c, memory.id)))                                        \
    X(deregister, mpxy_deregister(c, region.id))                                                   \
    X(revoke, mpxy_revoke(c, region.id))                                                           \
    X(queue_create, THEN(mpxy_queue_create(c, &made), mpxy_queue_destroy(c, made)))                \
    X(queue_destroy, mpxy_queue_destroy(c, spare_queue))                                           \
    X(queue_news, mpxy_queue_news(c, spare_queue))                                                 \
    X(queue_notify, mpxy_queue_notify(c, spare_queue, 1))                                          \
    X(queue_len, mpxy_queue_len(c, spare_queue))                                                   \
    X(queue_fd, mpxy_queue_fd(c, spare_queue))                                                     \
    X(queue_arm, mpxy_queue_arm(c, spare_queue, MPXY_ARM_NEXT, call_back, &callbacks))             \
    X(poll, take(a.queue, 0))                                                                      \
    X(poll_waiting, take(spare_queue, 1))                                                          \
    X(wait_any, mpxy_wait_any(c, (uint32_t[]){spare_queue, a.queue}, 2, 1, 1))                     \
    X(srq_create, THEN(mpxy_srq_create(c, spare_domain, 1, spare_queue, &made), mpxy_srq_destroy(c, made))) \
    X(srq_destroy, mpxy_srq_destroy(c, srq))                                                       \
    X(qp_create, THEN(new_qp(spare_domain, spare_queue, 0, MPXY_DATAGRAM, &made), mpxy_qp_destroy(c, made))) \
    X(qp_create_on_srq, THEN(new_qp(a.domain, spare_queue, srq, MPXY_RELIABLE, &made), mpxy_qp_destroy(c, made))) \
    X(qp_destroy, mpxy_qp_destroy(c, a.qp))                                                        \
    X(qp_destroy_idle, mpxy_qp_destroy(c, idle_qp))                                                \
    X(qp_destroy_datagram, mpxy_qp_destroy(c, datagram_qp))                                        \
    X(qp_query, mpxy_qp_query(c, a.qp, &state))                                                    \
    X(qp_pair, mpxy_qp_pair(c, idle_qp, &attributes))                                              \
    X(qp_modify, mpxy_qp_modify(c, a.qp, MPXY_STATE_ERROR, NULL))                                  \
    X(qp_modify_reset, mpxy_qp_modify(c, a.qp, MPXY_STATE_RESET, NULL))                            \
    X(post, post_to(a.qp, MPXY_OP_WRITE, NULL))                                                    \
    X(post_idle, post_to(idle_qp, MPXY_OP_READ, NULL))                                             \
    X(post_datagram, post_to(datagram_qp, MPXY_OP_SEND, &nobody))                                  \
    X(post_receive, receive_on(a.qp, 0))                                                           \
    X(post_receive_datagram, receive_on(datagram_qp, 0))                                           \
    X(post_receive_shared, receive_on(0, srq))                                                     \
    X(listen, THEN(mpxy_listen(c, OWN_SERVICE, spare_queue, NULL, &made), mpxy_unlisten(c, made))) \
    X(unlisten, mpxy_unlisten(c, listener))                                                        \
    X(connect, mpxy_connect(c, idle_qp, b.info.listen, IDLE_SERVICE, NULL))                        \
    X(request_query, mpxy_request_query(c, waiting, &peer))                                        \
    X(accept, mpxy_accept(c, waiting, idle_qp, NULL, 0))                                           \
    X(reject, mpxy_reject(c, waiting, NULL, 0))                                                    \
    X(wait_connected, mpxy_wait_connected(c, idle_qp, 1, &peer))                                   \
    X(disconnect, mpxy_disconnect(c, a.qp, 0))                                                     \
    X(wait_disconnected, mpxy_wait_disconnected(c, a.qp, 1))                                       \
    X(id_create, THEN(mpxy_id_create(c, spare_queue, &made), mpxy_qp_destroy(c, made)))            \
    X(id_listen, THEN(mpxy_id_listen(c, &(uint16_t){0}, spare_queue, &made), mpxy_unlisten(c, made))) \
    X(id_query_reply, mpxy_id_query_reply(c, id, &peer))                                           \
    X(id_ready, mpxy_id_ready(c, id))

#define NUMBER(name, call) CALL_##name,
#define NAME(name, call) #name,
enum call { CALLS(NUMBER) COUNT };
static const char *names[] = {CALLS(NAME)};

static int make(enum call call)
{
    static _Alignas(4096) char page[4096];
    struct mpxy_info info = MPXY_NEW(mpxy_info);
    struct mpxy_region memory = MPXY_NEW(mpxy_region);
    struct mpxy_qp_state state = MPXY_NEW(mpxy_qp_state);
    struct mpxy_qp_attributes attributes = MPXY_NEW(mpxy_qp_attributes, .peer = nobody);
    struct mpxy_peer peer = MPXY_NEW(mpxy_peer);
    struct mpxy_piece piece = {.len = 4096, .fd = memfd};
    uint32_t made;
    int result;
#define CASE(name, call) case CALL_##name: return call;
    switch (call) {
        CALLS(CASE)
    default:
        abort();
    }
}

static enum call calls[2];
static atomic_int finished[2];
static pthread_barrier_t barrier;

static void race(int me)
{
    pthread_barrier_wait(&barrier);
    for (int repeat = 0; repeat == 0 || (repeat < MOST_REPEATS && !finished[!me]); repeat++) {
        int result = make(calls[me]);
        HOLDS(result != MPXY_EINTERNAL && result != MPXY_EGONE);
        finished[me] = 1;
        sched_yield();
    }
    pthread_barrier_wait(&barrier);
}

static void *other_thread(void *unused)
{
    for (;;)
        race(1);
    return unused;
}

/* The round may have freed it already. */
#define GONE(call) ({ int result = (call); GIVES(result == MPXY_EINVAL ? 0 : result, 0); })

static void round_of(enum call first, enum call second)
{
    struct side caller = b;
    region = (struct mpxy_region)MPXY_NEW(mpxy_region);
    OK(mpxy_alloc(c, a.domain, MPXY_ORDINARY, 4096, MPXY_LOCAL_WRITE, &region));
    OK(mpxy_domain_create(c, MPXY_STAGED, &spare_domain));
    OK(mpxy_queue_create(c, &spare_queue));
    OK(mpxy_queue_create(c, &a.queue));
    OK(mpxy_queue_create(b.client, &b.queue));
    OK(mpxy_queue_create(b.client, &caller.queue));
    OK(mpxy_srq_create(c, a.domain, 16, a.queue, &srq));
    OK(new_qp(a.domain, a.queue, 0, MPXY_RELIABLE, &idle_qp));
    OK(new_qp(a.domain, a.queue, 0, MPXY_DATAGRAM, &datagram_qp));
    OK(mpxy_id_create(c, a.queue, &id));
    make_qp(&a, 0);
    make_qp(&b, 0);
    make_qp(&caller, 0);
    join(&a, &b);
    waiting = request(&caller, &a);
    OK(mpxy_listen(c, SERVICE, a.queue, NULL, &listener));

    calls[0] = first, calls[1] = second;
    finished[0] = finished[1] = posted = completed = 0;
    race(0);

    OK(mpxy_check(c));
    GONE(mpxy_reject(c, waiting, NULL, 0));
    GONE(mpxy_unlisten(c, listener));
    GONE(mpxy_qp_destroy(c, a.qp));
    GONE(mpxy_qp_destroy(c, idle_qp));
    GONE(mpxy_qp_destroy(c, datagram_qp));
    GONE(mpxy_srq_destroy(c, srq));
    GONE(mpxy_deregister(c, region.id));
    OK(mpxy_qp_destroy(c, id));
    while (take(a.queue, 0) > 0) {}
    /* A reset drops completions. */
    if (first == CALL_qp_modify_reset || second == CALL_qp_modify_reset)
        HOLDS(completed <= posted);
    else
        GIVES(completed, posted);
    GONE(mpxy_domain_destroy(c, spare_domain));
    GONE(mpxy_queue_destroy(c, spare_queue));
    OK(mpxy_queue_destroy(c, a.queue));
    OK(mpxy_qp_destroy(b.client, b.qp));
    OK(mpxy_qp_destroy(b.client, caller.qp));
    OK(mpxy_queue_destroy(b.client, b.queue));
    OK(mpxy_queue_destroy(b.client, caller.queue));
}

static void name_the_pair(int status, void *unused)
{
    (void)unused;
    if (status != 0)
        fprintf(stderr, "in the round of %s and %s\n", names[calls[0]], names[calls[1]]);
}

int main(int argc, char **argv)
{
    pthread_t thread;
    struct mpxy_qp_state state = MPXY_NEW(mpxy_qp_state);
    GIVES(argc, 2);
    a = open_side(argv[1], MPXY_STAGED), b = open_side(argv[1], MPXY_STAGED), c = a.client;
    OK(mpxy_alloc(b.client, b.domain, MPXY_SHARED, 4096, EVERY_RIGHT, &far));
    make_qp(&b, 0);
    OK(mpxy_qp_query(b.client, b.qp, &state));
    nobody = state.address;
    memfd = memfd_create("own", MFD_ALLOW_SEALING);
    OK(ftruncate(memfd, 4096));
    OK(fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK));
    OK(on_exit(name_the_pair, NULL));
    OK(pthread_barrier_init(&barrier, NULL, 2));
    OK(pthread_create(&thread, NULL, other_thread, NULL));
    for (enum call first = 0; first < COUNT; first++)
        for (enum call second = first; second < COUNT; second++)
            round_of(first, second);
    /* The race that is hardest to hit. */
    for (int round = 0; round < 100; round++)
        round_of(CALL_qp_destroy_idle, CALL_post_idle);
    OK(mpxy_domain_destroy(c, a.domain));
    printf("%d pairs passed\n", COUNT * (COUNT + 1) / 2);
    return 0;
}
