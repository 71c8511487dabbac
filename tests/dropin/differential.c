/* Makes seeded sequences of calls, wrong ones too, and prints what comes of them. The transcript
 * must be the same on Soft-RoCE and on mpxyd.
 * Usage: differential FIRST_SEED SEEDS ADDRESS GID_INDEX [SOCKET SOCKET] */
#include "rig.h"
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

enum { SIZE = 1 << 16 };

static struct end a, b;
static uint64_t state;
static _Alignas(8) unsigned char source[SIZE], target[SIZE];
static struct ibv_mr *source_mr, *constant_mr, *target_mr, *closed_mr;
static struct sockaddr_in server = {.sin_family = AF_INET};

static uint32_t below(uint32_t bound)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % bound;
}

static uint32_t hash(const void *memory, size_t len)
{
    uint32_t sum = 2166136261u;
    for (const unsigned char *byte = memory; len--; byte++)
        sum = (sum ^ *byte) * 16777619;
    return sum;
}

static void scramble(void)
{
    for (int i = 0; i < SIZE; i++)
        source[i] = below(256), target[i] = below(256);
}

static int state_of(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr made_with;
    CHECK(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &made_with));
    return attr.qp_state;
}

/* Prints the fields that verbs defines for it. */
static int show(const char *side, struct end *end, struct ibv_cq *cq)
{
    struct ibv_wc wc = await(cq);
    printf("  %s: id %lu status %d own qp %d", side, wc.wr_id, wc.status, wc.qp_num == end->qp->qp_num);
    if (!wc.status) {
        printf(" opcode %d", wc.opcode);
        if (wc.opcode & IBV_WC_RECV || wc.opcode == IBV_WC_RDMA_READ)
            printf(" bytes %u", wc.byte_len);
        if (wc.opcode & IBV_WC_RECV && wc.wc_flags & IBV_WC_WITH_IMM)
            printf(" immediate %08x", wc.imm_data);
        if (wc.opcode & IBV_WC_RECV && end->qp->qp_type == IBV_QPT_UD)
            printf(" header %d sender %d", wc.wc_flags & IBV_WC_GRH, wc.src_qp == a.qp->qp_num);
    }
    puts("");
    return wc.status;
}

/* Cuts `len` bytes into segments that lie apart. */
static int scatter(struct ibv_sge *list, unsigned char *memory, uint32_t key, uint32_t len)
{
    int count = len < SEGMENTS ? 1 : 1 + below(SEGMENTS);
    for (int i = 0; i < count; i++) {
        uint32_t part = i == count - 1 ? len : 1 + below(len / SEGMENTS + 1) / 2;
        list[i] = (struct ibv_sge){(uintptr_t)memory + i * (SIZE / SEGMENTS) + below(64), part, key};
        len -= part;
    }
    return count;
}

static void registrations(void)
{
    for (int i = 0; i < 6; i++) {
        int access = below(16), place = below(4);
        void *at = place ? source + below(100) : (void *)4096;
        struct ibv_mr *mr = ibv_reg_mr(a.pd, at, 1 + below(9000), access);
        printf("register: access %d mapped %d: %d\n", access, !!place, mr ? 0 : errno);
        CHECK(!mr || !ibv_dereg_mr(mr));
    }
    renew(&a, IBV_QPT_RC, NULL);
    printf("free while in use: domain %d", ibv_dealloc_pd(a.pd));
    printf(" queue %d", ibv_destroy_cq(a.sent));
    printf(" channel %d\n", ibv_destroy_comp_channel(a.channel));
}

static void transitions(void)
{
    static const int states[] = {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_ERR};
    static const int extras[] = {IBV_QP_ACCESS_FLAGS, IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_QKEY,
                                 IBV_QP_PATH_MTU, IBV_QP_TIMEOUT, IBV_QP_MIN_RNR_TIMER, IBV_QP_SQ_PSN};
    int datagram = below(2);
    const int masks[] = {IBV_QP_STATE, TO_INIT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
                         datagram ? IBV_QP_STATE : TO_RTR,
                         datagram ? IBV_QP_STATE | IBV_QP_SQ_PSN : TO_RTS, IBV_QP_STATE};
    renew(&a, datagram ? IBV_QPT_UD : IBV_QPT_RC, NULL);
    renew(&b, IBV_QPT_RC, NULL);
    struct ibv_ah_attr address = towards(&a, &b).ah_attr;
    struct ibv_ah *ah = ibv_create_ah(a.pd, &address);
    CHECK(ah);
    for (int i = 0, at = 0; i < 16; i++) {
        struct ibv_qp_attr attr = towards(&a, &b);
        int to = below(3) ? (at + 1) % 5 : (int)below(5), mask = below(8) ? masks[to] : IBV_QP_STATE;
        if (!below(4))
            mask ^= extras[below(8)];
        if (!below(10))
            attr.port_num = 2;
        attr.qp_state = states[to];
        int outcome = ibv_modify_qp(a.qp, &attr, mask);
        printf("modify: ud %d from %d to %d mask %x port %d: %d", datagram, states[at], states[to], mask,
               attr.port_num, outcome);
        printf(" state %d\n", state_of(a.qp));
        at = outcome ? at : to;
        struct ibv_send_wr *bad, send = {.opcode = IBV_WR_SEND, .wr.ud.ah = ah};
        struct ibv_recv_wr *bad_receive, receive = {0};
        if (at < 3)
            printf("  early send: %d\n", ibv_post_send(a.qp, &send, &bad));
        if (at == 0)
            printf("  early receive: %d\n", ibv_post_recv(a.qp, &receive, &bad_receive));
    }
    CHECK(!ibv_destroy_ah(ah));
}

enum mistake { NONE, REMOTE_KEY, REMOTE_RANGE, REMOTE_RIGHTS, LOCAL_KEY, LOCAL_RANGE, SHORT_RECEIVE,
               NO_RECEIVE, TOO_MANY_SEGMENTS, LONG_INLINE, MISALIGNED, RECEIVE_KEY, MISTAKES };

/* Returns whether the connection has survived. */
static int request(uint64_t id, struct ibv_srq *srq, enum mistake mistake)
{
    static const uint32_t lengths[] = {0, 1, 8, 64, 97, 1024, 1025, 8192, 8193, 16000};
    struct ibv_sge list[SEGMENTS + 20] = {0}, into[SEGMENTS];
    int opcode = below(IBV_WR_ATOMIC_FETCH_AND_ADD + 1);
    int atomic = opcode >= IBV_WR_ATOMIC_CMP_AND_SWP, returns = opcode >= IBV_WR_RDMA_READ;
    int sends = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
    int consumes = sends || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    uint32_t len = atomic ? 8 : lengths[mistake ? 2 + below(8) : below(10)];
    struct ibv_send_wr *bad, wr = {.wr_id = id, .sg_list = list, .opcode = opcode,
                                   .send_flags = IBV_SEND_SIGNALED, .imm_data = below(1 << 30)};
    wr.num_sge = len ? scatter(list, source, source_mr->lkey, len) : 0;
    if (atomic)
        wr.num_sge = 1, list[0] = (struct ibv_sge){(uintptr_t)source + 8 * below(99), 8, source_mr->lkey};
    if (mistake == LONG_INLINE && !returns)
        wr.num_sge = 1, list[0].length = 5000, wr.send_flags |= IBV_SEND_INLINE;
    else if (!returns && len <= 64 && !mistake && below(2))
        wr.send_flags |= IBV_SEND_INLINE;

    uintptr_t at = (uintptr_t)target + (mistake == REMOTE_RANGE ? SIZE : 8 * below(999));
    uint32_t key = mistake == REMOTE_RIGHTS ? closed_mr->rkey : target_mr->rkey;
    /* A transfer of nothing needs no key. */
    if (mistake == REMOTE_KEY || !len)
        key ^= 0x55;
    if (atomic) {
        uint64_t operand = below(99);
        if (mistake != REMOTE_RANGE && below(2))
            operand = *(uint64_t *)at;
        wr.wr.atomic = (typeof(wr.wr.atomic)){at + (mistake == MISALIGNED), operand, below(99), key};
    } else {
        wr.wr.rdma = (typeof(wr.wr.rdma)){at, key};
    }
    if (mistake == LOCAL_KEY)
        list[0].lkey = returns ? constant_mr->lkey : list[0].lkey ^ 0x5500;
    if (mistake == LOCAL_RANGE)
        list[0].addr = (uintptr_t)source + SIZE;
    if (mistake == TOO_MANY_SEGMENTS)
        wr.num_sge = SEGMENTS + 20;

    printf("request: opcode %d bytes %u flags %d mistake %d", opcode, len, wr.send_flags, mistake);
    int refused = mistake == TOO_MANY_SEGMENTS || (mistake == LONG_INLINE && !returns);
    int receives = consumes && mistake != NO_RECEIVE && !refused;
    if (receives) {
        struct ibv_recv_wr *bad_receive, receive = {.wr_id = id, .sg_list = into};
        receive.num_sge = scatter(into, target, target_mr->lkey ^ (mistake == RECEIVE_KEY ? 0x5500 : 0),
                                  mistake == SHORT_RECEIVE ? len - 1 : len + 1 + below(9));
        CHECK(!(srq ? ibv_post_srq_recv(srq, &receive, &bad_receive) : ibv_post_recv(b.qp, &receive, &bad_receive)));
    }
    int outcome = ibv_post_send(a.qp, &wr, &bad);
    printf(": %d\n", outcome);
    if (outcome)
        return 1;
    int failed = show("sender", &a, a.sent);
    if (receives && (!failed || mistake == RECEIVE_KEY))
        show("receiver", &b, b.received);
    if (failed)
        return 0;
    printf("  memory %08x %08x\n", hash(source, SIZE), hash(target, SIZE));
    return 1;
}

static void reliable(void)
{
    struct ibv_srq *srq = NULL;
    if (below(3) == 0)
        CHECK(srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, SEGMENTS, 0}}));
    scramble();
    renew(&a, IBV_QPT_RC, NULL);
    renew(&b, IBV_QPT_RC, srq);
    make_ready(&a, &b, 0);
    make_ready(&b, &a, 0);
    struct ibv_recv_wr *bad_receive, receive = {.wr_id = 100};
    while (!(errno = ibv_post_recv(a.qp, &receive, &bad_receive)))
        receive.wr_id++;
    printf("receives until full: %lu, then %d\n", receive.wr_id - 100, errno);

    int alive = 1;
    for (int id = 0; id < 12 && alive; id++)
        alive = request(id, srq, id < 4 ? NONE : below(MISTAKES));
    if (alive)
        CHECK(!ibv_modify_qp(a.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    struct ibv_send_wr *bad, late = {.wr_id = 99, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
    printf("afterwards: state %d", state_of(a.qp));
    printf(" send %d\n", ibv_post_send(a.qp, &late, &bad));
    show("sender", &a, a.sent);
    show("first receive", &a, a.received);
    renew(&b, IBV_QPT_RC, NULL);
    CHECK(!srq || !ibv_destroy_srq(srq));
}

static void datagrams(void)
{
    struct ibv_srq *srq = NULL;
    if (below(2))
        CHECK(srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, SEGMENTS, 0}}));
    scramble();
    renew(&a, IBV_QPT_UD, NULL);
    renew(&b, IBV_QPT_UD, srq);
    make_ready(&a, &b, 0);
    make_ready(&b, &a, 0);
    struct ibv_qp_attr attr = towards(&a, &b);
    struct ibv_ah *ah = ibv_create_ah(a.pd, &attr.ah_attr);
    CHECK(ah);
    for (int id = 0; id < 4; id++) {
        struct ibv_sge list[SEGMENTS], into = {(uintptr_t)target, 4096 + 40, target_mr->lkey};
        struct ibv_recv_wr *bad_receive, receive = {.wr_id = id, .sg_list = &into, .num_sge = 1};
        struct ibv_send_wr *bad, wr = {.wr_id = id, .sg_list = list, .send_flags = IBV_SEND_SIGNALED,
                                       .wr.ud = {ah, b.qp->qp_num, QKEY}};
        CHECK(!(srq ? ibv_post_srq_recv(srq, &receive, &bad_receive) : ibv_post_recv(b.qp, &receive, &bad_receive)));
        /* With a wrong Q_Key it is dropped, and the next one takes the receive. */
        for (int wrong = below(2); wrong >= 0; wrong--) {
            uint32_t len = 1 + below(4096);
            wr.opcode = IBV_WR_SEND + below(2);
            wr.imm_data = below(1 << 30);
            wr.num_sge = scatter(list, source, source_mr->lkey, len);
            wr.wr.ud.remote_qkey = QKEY + wrong;
            printf("datagram: bytes %u wrong key %d: %d\n", len, wrong, ibv_post_send(a.qp, &wr, &bad));
            show("sender", &a, a.sent);
        }
        show("receiver", &b, b.received);
        printf("  memory %08x\n", hash(target + 40, SIZE - 40));
    }
    renew(&b, IBV_QPT_RC, NULL);
    CHECK(!ibv_destroy_ah(ah) && (!srq || !ibv_destroy_srq(srq)));
}

static void said(const char *call, int outcome)
{
    printf("%s: %d\n", call, outcome ? errno : 0);
}

/* Prints the next event, and returns its id. */
static struct rdma_cm_id *event(const char *side, struct rdma_event_channel *channel)
{
    struct rdma_cm_event *next;
    CHECK(is_readable(channel->fd, PATIENCE) && !rdma_get_cm_event(channel, &next));
    struct rdma_conn_param *terms = &next->param.conn;
    printf("  %s: %s status %d", side, rdma_event_str(next->event), next->status);
    if (terms->private_data_len)
        printf(" private %d %08x", terms->private_data_len, hash(terms->private_data, terms->private_data_len));
    if (terms->private_data_len && !next->status)
        printf(" depths %d %d retries %d", terms->responder_resources, terms->initiator_depth, terms->rnr_retry_count);
    puts("");
    struct rdma_cm_id *id = next->id;
    CHECK(!rdma_ack_cm_event(next));
    return id;
}

static struct rdma_conn_param terms_with(int private)
{
    struct rdma_conn_param terms = {.private_data = source, .private_data_len = private, .retry_count = 7};
    terms.responder_resources = below(5);
    terms.initiator_depth = below(5);
    terms.rnr_retry_count = below(8);
    return terms;
}

static void give_qp(struct rdma_cm_id *id)
{
    said("create qp", rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}}));
}

static void discard(struct rdma_cm_id *id)
{
    if (id->qp)
        rdma_destroy_qp(id);
    CHECK(!rdma_destroy_id(id));
}

static void connections(void)
{
    enum { NOBODY, REJECT, CLIENT_ENDS, SERVER_ENDS, CLIENT_VANISHES, PLOTS } plot = below(PLOTS);
    struct rdma_event_channel *near = rdma_create_event_channel(), *far = rdma_create_event_channel();
    struct rdma_cm_id *client, *listener, *rival, *accepted = NULL;
    struct sockaddr_in address = server;
    printf("connection: plot %d\n", plot);
    CHECK(!rdma_create_id(near, &client, NULL, RDMA_PS_TCP));
    CHECK(!rdma_create_id(far, &listener, NULL, RDMA_PS_TCP) && !rdma_create_id(far, &rival, NULL, RDMA_PS_TCP));
    if (below(2))
        address.sin_addr.s_addr = INADDR_ANY;
    said("bind", rdma_bind_addr(listener, (struct sockaddr *)&address));
    printf("  has a device: %d\n", !!listener->verbs);
    said("bind again", rdma_bind_addr(listener, (struct sockaddr *)&address));
    address.sin_port = rdma_get_src_port(listener);
    said("listen", rdma_listen(listener, below(2)));
    said("bind a taken port", rdma_bind_addr(rival, (struct sockaddr *)&address));
    discard(rival);
    if (plot == NOBODY)
        discard(listener);

    struct rdma_conn_param terms = terms_with(below(57));
    address.sin_addr = server.sin_addr;
    said("resolve", rdma_resolve_addr(client, NULL, (struct sockaddr *)&address, 9000));
    event("client", near);
    give_qp(client);
    said("connect before route", rdma_connect(client, &terms));
    said("route", rdma_resolve_route(client, 9000));
    event("client", near);
    said("connect", rdma_connect(client, &terms));
    said("connect again", rdma_connect(client, &terms));
    if (plot != NOBODY) {
        accepted = event("server", far);
        printf("  ports match: %d %d\n", rdma_get_src_port(accepted) == address.sin_port,
               rdma_get_dst_port(accepted) == rdma_get_src_port(client));
    }
    if (plot == REJECT)
        said("reject", rdma_reject(accepted, source, below(149)));
    if (plot > REJECT) {
        terms = terms_with(below(197));
        give_qp(accepted);
        said("accept", rdma_accept(accepted, &terms));
    }
    event("client", near);
    printf("  client's state %d\n", state_of(client->qp));
    if (plot > REJECT)
        event("server", far);
    if (plot == CLIENT_ENDS || plot == SERVER_ENDS) {
        struct rdma_cm_id *first = plot == CLIENT_ENDS ? client : accepted, *second = first == client ? accepted : client;
        said("disconnect", rdma_disconnect(first));
        event("second", second->channel);
        printf("  states %d %d\n", state_of(first->qp), state_of(second->qp));
        said("disconnect too", rdma_disconnect(second));
        event("first", first->channel);
        said("disconnect again", rdma_disconnect(first));
    }
    discard(client);
    if (plot == CLIENT_VANISHES)
        event("server", far);
    if (accepted)
        discard(accepted), discard(listener);
    rdma_destroy_event_channel(near);
    rdma_destroy_event_channel(far);
}

int main(int count, char **arguments)
{
    CHECK((count == 5 || count == 7) && inet_pton(AF_INET, arguments[3], &server.sin_addr) == 1);
    setlinebuf(stdout);
    a = open_end(count == 7 ? arguments[5] : NULL, atoi(arguments[4]));
    b = open_end(count == 7 ? arguments[6] : NULL, atoi(arguments[4]));
    CHECK((source_mr = ibv_reg_mr(a.pd, source, SIZE, ALL)) && (constant_mr = ibv_reg_mr(a.pd, source, SIZE, 0)));
    CHECK(target_mr = ibv_reg_mr(b.pd, target, SIZE, ALL));
    CHECK(closed_mr = ibv_reg_mr(b.pd, target, SIZE, IBV_ACCESS_LOCAL_WRITE));
    void (*const parts[])(void) = {registrations, transitions, reliable, datagrams, connections};
    for (int seed = atoi(arguments[1]), end = seed + atoi(arguments[2]); seed < end; seed++) {
        for (size_t part = 0; part < sizeof parts / sizeof *parts; part++) {
            printf("== seed %d part %zu\n", seed, part);
            state = seed * 1000 + part;
            below(2);
            parts[part]();
        }
    }
    puts("the end");
}
