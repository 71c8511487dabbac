// What the examples share. Each is a server without an argument, and a client with the server's
// daemon as its argument. MPXYD_SOCKET names their own daemon.
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <mpxy.h>

#define TRY(call) try_call(call, #call)

static inline int try_call(int result, const char *call)
{
    if (result < 0) {
        fprintf(stderr, "%s: %s\n", call, mpxy_last_error());
        exit(1);
    }
    return result;
}

struct session {
    struct mpxy_client *client;
    uint32_t domain, queue;
};

// Where a peer's memory is. It travels as private data, here in the host's byte order.
struct place {
    uint64_t addr;
    uint32_t key, len;
};

static inline struct session open_session(uint32_t landing)
{
    struct session s;
    TRY(mpxy_open(NULL, &s.client));
    TRY(mpxy_domain_create(s.client, landing, &s.domain));
    TRY(mpxy_queue_create(s.client, &s.queue));
    return s;
}

static inline uint32_t new_qp(struct session s)
{
    struct mpxy_qp_options options = MPXY_NEW(mpxy_qp_options, .queue = s.queue);
    uint32_t qp;
    TRY(mpxy_qp_create(s.client, s.domain, &options, &qp));
    return qp;
}

static inline struct mpxy_region new_region(struct session s, size_t len, uint32_t access)
{
    struct mpxy_region region = MPXY_NEW(mpxy_region);
    TRY(mpxy_alloc(s.client, s.domain, MPXY_SHARED, len, access, &region));
    return region;
}

static inline struct mpxy_event next_event(struct session s)
{
    struct mpxy_event event;
    TRY(mpxy_poll(s.client, s.queue, &event, sizeof event, 1, -1));
    return event;
}

// Waits for a completion, and insists on success.
static inline struct mpxy_event next_completion(struct session s)
{
    struct mpxy_event event;
    do
        event = next_event(s);
    while (event.kind != MPXY_EVENT_COMPLETION);
    if (event.status != MPXY_STATUS_SUCCESS) {
        fprintf(stderr, "a request failed: %s\n", mpxy_strstatus(event.status));
        exit(1);
    }
    return event;
}

static inline void start_listening(struct session s, uint16_t service)
{
    uint32_t listener;
    TRY(mpxy_listen(s.client, service, s.queue, NULL, &listener));
    puts("listening");
    fflush(stdout);
}

// Tells each peer where `region` is, until that many have come and gone. It does nothing for
// their reads and atomics.
static inline void offer_region(struct session s, uint16_t service, struct mpxy_region region,
                                int peers)
{
    struct place place = {(uintptr_t)region.addr, region.key, (uint32_t)region.len};
    start_listening(s, service);
    while (peers > 0) {
        struct mpxy_event event = next_event(s);
        if (event.kind == MPXY_EVENT_REQUEST)
            TRY(mpxy_accept(s.client, event.request, new_qp(s), &place, sizeof place));
        if (event.kind == MPXY_EVENT_ENDED) {
            TRY(mpxy_qp_destroy(s.client, event.qp));
            peers--;
        }
    }
}

// Connects, and returns the place that the server offers, if any.
static inline struct place connect_to(struct session s, uint32_t qp, const char *target,
                                      uint16_t service)
{
    struct mpxy_peer peer = MPXY_NEW(mpxy_peer);
    struct place place;
    TRY(mpxy_connect(s.client, qp, target, service, NULL));
    TRY(mpxy_wait_connected(s.client, qp, -1, &peer));
    memcpy(&place, peer.private_data, sizeof place);
    return place;
}

static inline void hang_up(struct session s, uint32_t qp)
{
    TRY(mpxy_disconnect(s.client, qp, 0));
    TRY(mpxy_wait_disconnected(s.client, qp, -1));
}

#endif
