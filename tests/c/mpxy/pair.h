/* Two clients of libmpxy in one process, each on its own daemon or both on one. */
#ifndef PAIR_H
#define PAIR_H

#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mpxy.h>

#define PATIENCE 60000
#define GIVES(call, wanted) gives(call, wanted, #call, __FILE__, __LINE__)
#define OK(call) GIVES(call, 0)
#define HOLDS(condition) GIVES(!!(condition), 1)

enum { SERVICE = 7100, EVERY_RIGHT = MPXY_REMOTE_WRITE | MPXY_REMOTE_READ | MPXY_REMOTE_ATOMIC };

struct side {
    struct mpxy_client *client;
    uint32_t domain, queue, qp;
    struct mpxy_info info;
};

static inline void gives(int got, int wanted, const char *call, const char *file, int line)
{
    if (got == wanted)
        return;
    fprintf(stderr, "%s:%d: %s gave %d, not %d; the last error was: %s\n", file, line, call, got,
            wanted, mpxy_last_error());
    exit(1);
}

static inline struct side open_side(const char *socket, uint32_t landing)
{
    struct mpxy_open_options options = MPXY_NEW(mpxy_open_options, .socket = socket);
    struct side side = {.info = MPXY_NEW(mpxy_info)};
    OK(mpxy_open(&options, &side.client));
    OK(mpxy_query(side.client, &side.info));
    OK(mpxy_domain_create(side.client, landing, &side.domain));
    OK(mpxy_queue_create(side.client, &side.queue));
    return side;
}

static inline void make_qp(struct side *side, uint32_t srq)
{
    struct mpxy_qp_options options = MPXY_NEW(mpxy_qp_options, .queue = side->queue, .srq = srq);
    OK(mpxy_qp_create(side->client, side->domain, &options, &side->qp));
}

static inline struct mpxy_event await(const struct side *side, uint32_t kind)
{
    struct mpxy_event event;
    GIVES(mpxy_poll(side->client, side->queue, &event, sizeof event, 1, PATIENCE), 1);
    GIVES(event.kind, kind);
    return event;
}

/* Returns the request as `to` gets it. */
static inline uint32_t request(const struct side *from, const struct side *to)
{
    struct mpxy_connect_options options =
        MPXY_NEW(mpxy_connect_options, .timeout_ms = PATIENCE, .private_data = "hi", .private_len = 3);
    struct mpxy_peer peer = MPXY_NEW(mpxy_peer);
    uint32_t listener;
    OK(mpxy_listen(to->client, SERVICE, to->queue, NULL, &listener));
    OK(mpxy_connect(from->client, from->qp, to->info.listen, SERVICE, &options));
    struct mpxy_event event = await(to, MPXY_EVENT_REQUEST);
    OK(mpxy_request_query(to->client, event.request, &peer));
    HOLDS(event.listener == listener && strcmp((char *)peer.private_data, "hi") == 0);
    OK(mpxy_unlisten(to->client, listener));
    return event.request;
}

static inline void join(const struct side *from, const struct side *to)
{
    OK(mpxy_accept(to->client, request(from, to), to->qp, NULL, 0));
    await(from, MPXY_EVENT_ESTABLISHED);
    await(to, MPXY_EVENT_ESTABLISHED);
}

#endif
