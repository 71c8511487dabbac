/* What the drop-in's test programs share: two ends, each with a device opened for itself. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno); \
            exit(1); \
        } \
    } while (0)

enum {
    ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
          IBV_ACCESS_REMOTE_ATOMIC,
    TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT,
    TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    TO_RTS = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
             IBV_QP_MAX_QP_RD_ATOMIC,
    QKEY = 0x1111,
    DEPTH = 15,
    SEGMENTS = 4,
    PATIENCE = 60,
};

struct end {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *sent, *received;
    struct ibv_qp *qp;
    union ibv_gid gid;
    int gid_index;
};

/* Under mpxyd, `socket` chooses the daemon. */
static inline struct end open_end(const char *socket, int gid_index)
{
    struct end end = {.gid_index = gid_index};
    if (socket)
        setenv("MPXYD_SOCKET", socket, 1);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    CHECK(end.context = ibv_open_device(devices[0]));
    ibv_free_device_list(devices);
    CHECK(!ibv_query_gid(end.context, 1, gid_index, &end.gid));
    CHECK(end.pd = ibv_alloc_pd(end.context));
    CHECK(end.channel = ibv_create_comp_channel(end.context));
    CHECK(end.sent = ibv_create_cq(end.context, 256, NULL, NULL, 0));
    CHECK(end.received = ibv_create_cq(end.context, 256, NULL, end.channel, 0));
    return end;
}

/* Replaces its queue pair with a new one, and empties its queues. */
static inline void renew(struct end *end, enum ibv_qp_type type, struct ibv_srq *srq)
{
    struct ibv_wc wc;
    CHECK(!end->qp || !ibv_destroy_qp(end->qp));
    while (ibv_poll_cq(end->sent, 1, &wc) > 0 || ibv_poll_cq(end->received, 1, &wc) > 0)
        ;
    struct ibv_qp_init_attr with = {.send_cq = end->sent, .recv_cq = end->received, .srq = srq,
                                    .qp_type = type, .cap = {DEPTH, DEPTH, SEGMENTS, SEGMENTS, 64}};
    CHECK(end->qp = ibv_create_qp(end->pd, &with));
}

/* Valid values for every change of state. */
static inline struct ibv_qp_attr towards(const struct end *from, const struct end *to)
{
    return (struct ibv_qp_attr){
        .port_num = 1, .qp_access_flags = ALL, .qkey = QKEY, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = to->qp->qp_num, .max_rd_atomic = 4, .max_dest_rd_atomic = 4,
        .min_rnr_timer = 1, .timeout = 18, .retry_cnt = 7, .rnr_retry = 7,
        .ah_attr = {.is_global = 1, .port_num = 1,
                    .grh = {.dgid = to->gid, .sgid_index = from->gid_index, .hop_limit = 9}}};
}

static inline void make_ready(struct end *from, const struct end *to, int rnr_retry)
{
    struct ibv_qp_attr attr = towards(from, to);
    int datagram = from->qp->qp_type == IBV_QPT_UD;
    attr.rnr_retry = rnr_retry;
    attr.qp_state = IBV_QPS_INIT;
    CHECK(!ibv_modify_qp(from->qp, &attr, TO_INIT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(from->qp, &attr, datagram ? IBV_QP_STATE : TO_RTR));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(from->qp, &attr, datagram ? IBV_QP_STATE | IBV_QP_SQ_PSN : TO_RTS));
}

static inline void join(struct end *a, struct end *b)
{
    renew(a, IBV_QPT_RC, NULL);
    renew(b, IBV_QPT_RC, NULL);
    make_ready(a, b, 7);
    make_ready(b, a, 7);
}

static inline struct ibv_wc await(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count;
    for (time_t deadline = time(NULL) + PATIENCE; !(count = ibv_poll_cq(cq, 1, &wc)); usleep(50))
        CHECK(time(NULL) < deadline);
    CHECK(count == 1);
    return wc;
}

static inline int is_readable(int fd, int seconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, seconds * 1000) == 1;
}
