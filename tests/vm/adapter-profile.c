/*
 * Makes Soft-RoCE behave as a real adapter does, as far as its provider in rdma-core shows.
 *
 *   cc -shared -fPIC -o adapter-profile.so adapter-profile.c -ldl -Wl,--no-as-needed -libverbs
 *   ADAPTER_PROFILE=mlx5 LD_PRELOAD=./adapter-profile.so mpxyd doctor --self-test
 *
 * What the adapter would refuse is refused. What would crash or corrupt the caller ends it.
 * Lines on standard error that start with "adapter:" tell the suite what a queue pair pins and
 * which path it sends on. ADAPTER_QUEUE_LIMIT is the most bytes that one queue pair may pin.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr_iova

enum excess_inline { REFUSED, REFUSED_WITHOUT_ERRNO, CUT };

struct profile {
    const char *name;
    uint32_t vendor;
    int max_sge;
    uint32_t max_inline;
    enum excess_inline excess_inline;
    /* Arrivals up to this size come in the completion, and the CPU copies them, checking no key. */
    uint32_t copied_by_cpu;
    /* A failure is reported on the oldest request that has had no completion. */
    bool blames_oldest;
    bool in_order, virtual_function, no_srq, no_atomics, no_datagrams;
};

static const struct profile profiles[] = {
    {"mlx5", 0x02c9, 30, 316, REFUSED, .copied_by_cpu = 32, .in_order = true},
    {"ib-vf", 0x02c9, 30, 316, REFUSED, .copied_by_cpu = 32, .virtual_function = true},
    {"hns", 0x19e5, 32, 32, CUT, .copied_by_cpu = 32},
    {"bnxt_re", 0x14e4, 6, 96, REFUSED_WITHOUT_ERRNO, .blames_oldest = true},
    {"irdma", 0x8086, 13, 101, REFUSED, .blames_oldest = true, .no_srq = true, .no_atomics = true},
    {"mana", 0x1414, 15, 0, CUT, .no_srq = true, .no_datagrams = true},
};

/* A virtual function's LID, and its partitions. It is only a limited member of the default one. */
enum { LID = 7, FULL_MEMBER = 0x8000, PKEYS = 3 };
static const uint16_t pkeys[PKEYS] = {0x7fff, 0x8012, 0x8034};

/* Stands in for the id of a posted request. */
struct request {
    uint64_t id;
    struct queue_pair *sender; /* NULL for a receive */
    struct request *next;
    struct ibv_sge first;
};

/* Never freed, as completions outlive their queue pair. */
struct queue_pair {
    struct ibv_qp *qp; /* NULL once destroyed */
    struct queue_pair *next;
    struct ibv_qp_cap cap;
    /* The send queue. Its entries come free only when a completion is polled. */
    struct request *oldest, **end;
    uint32_t outstanding;
    uint16_t pkey;
    struct ibv_ah_attr path;
    bool has_sent;
};

struct region {
    struct ibv_mr *mr;
    uint64_t iova;
    struct region *next;
};

static const struct profile *profile;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct queue_pair *queue_pairs;
static struct region *regions;
static struct ibv_context_ops soft;
static struct ibv_ah_attr last_address;
static bool may_destroy_after_removal;

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

static _Noreturn void die(const char *why)
{
    fprintf(stderr, "adapter: %s\n", why);
    abort();
}

static void *allocate(size_t size)
{
    void *memory = calloc(1, size);

    if (!memory)
        die("out of memory");
    return memory;
}

static void *refuse(int error)
{
    errno = error;
    return NULL;
}

__attribute__((constructor)) static void choose_profile(void)
{
    const char *name = getenv("ADAPTER_PROFILE");

    for (size_t i = 0; name && i < sizeof(profiles) / sizeof(*profiles); i++)
        if (!strcmp(name, profiles[i].name))
            profile = &profiles[i];
    if (!profile)
        die("ADAPTER_PROFILE names no profile");
}

/* The next three need the lock. */

static struct queue_pair *find_queue_pair(struct ibv_qp *qp)
{
    struct queue_pair *pair = queue_pairs;

    while (pair->qp != qp)
        pair = pair->next;
    return pair;
}

static struct region *find_region(uint32_t lkey)
{
    struct region *region = regions;

    while (region && region->mr->lkey != lkey)
        region = region->next;
    return region;
}

static void check_addresses(const struct ibv_sge *list, int count)
{
    for (int i = 0; profile->copied_by_cpu && i < count; i++) {
        struct region *region = find_region(list[i].lkey);

        if (region && region->iova != (uintptr_t)region->mr->addr)
            die("a local request names an address that is not the process's own");
    }
}

/* Posting and polling */

static void announce_path(struct queue_pair *pair)
{
    bool datagram = pair->qp->qp_type == IBV_QPT_UD;
    const struct ibv_ah_attr *path = datagram ? &last_address : &pair->path;

    if (!(pair->pkey & FULL_MEMBER))
        die("two limited members of a partition cannot talk");
    fprintf(stderr, "adapter: %s sends with P_Key %#x, level %d, class %d\n",
            datagram ? "UD" : "RC", pair->pkey, path->sl, path->grh.traffic_class);
}

static int post_one_send(struct queue_pair *pair, struct ibv_send_wr wr)
{
    struct ibv_send_wr *bad;
    struct request *request;
    uint64_t length = 0;
    int error;

    for (int i = 0; i < wr.num_sge; i++)
        length += wr.sg_list[i].length;
    if (!(wr.send_flags & IBV_SEND_INLINE))
        check_addresses(wr.sg_list, wr.num_sge);
    else if (length > pair->cap.max_inline_data)
        return EINVAL;
    if (profile->no_atomics &&
        (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD))
        return EINVAL;
    if (pair->outstanding == pair->cap.max_send_wr)
        return ENOMEM;
    if (profile->virtual_function && !pair->has_sent)
        announce_path(pair);
    pair->has_sent = true;

    request = allocate(sizeof(*request));
    *request = (struct request){.id = wr.wr_id, .sender = pair};
    wr.wr_id = (uintptr_t)request;
    wr.next = NULL;
    error = soft.post_send(pair->qp, &wr, &bad);
    if (error) {
        free(request);
        return error;
    }
    *pair->end = request;
    pair->end = &request->next;
    pair->outstanding++;
    return 0;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    struct queue_pair *pair;
    int error = 0;

    pthread_mutex_lock(&lock);
    pair = find_queue_pair(qp);
    for (*bad = wr; *bad && !(error = post_one_send(pair, **bad));)
        *bad = (*bad)->next;
    pthread_mutex_unlock(&lock);
    return error;
}

static int post_receives(struct ibv_qp *qp, struct ibv_srq *srq, struct ibv_recv_wr *wr,
                         struct ibv_recv_wr **bad)
{
    for (*bad = wr; *bad; *bad = (*bad)->next) {
        struct request *request = allocate(sizeof(*request));
        struct ibv_recv_wr one = **bad, *refused;
        int error;

        pthread_mutex_lock(&lock);
        check_addresses(one.sg_list, one.num_sge);
        pthread_mutex_unlock(&lock);
        request->id = one.wr_id;
        if (one.num_sge)
            request->first = one.sg_list[0];
        one.wr_id = (uintptr_t)request;
        one.next = NULL;
        error = qp ? soft.post_recv(qp, &one, &refused) : soft.post_srq_recv(srq, &one, &refused);
        if (error) {
            free(request);
            return error;
        }
    }
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    return post_receives(qp, NULL, wr, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    return post_receives(NULL, srq, wr, bad);
}

/* Soft-RoCE fails a receive whose region has gone. These adapters copy a small message anyway. */
static void complete_receive(struct request *request, struct ibv_wc *wc)
{
    struct ibv_sge first = request->first;
    bool refused = wc->status != IBV_WC_SUCCESS && wc->status != IBV_WC_WR_FLUSH_ERR;

    if (profile->copied_by_cpu && refused && first.length && !find_region(first.lkey)) {
        wc->byte_len = first.length < profile->copied_by_cpu ? first.length : profile->copied_by_cpu;
        memset((void *)(uintptr_t)first.addr, 0xa5, wc->byte_len);
        wc->status = IBV_WC_SUCCESS;
        wc->opcode = IBV_WC_RECV;
    }
    wc->wr_id = request->id;
    free(request);
}

/* Returns whether the completion is to be shown. Those of a destroyed queue pair are not. */
static bool complete_send(struct request *request, struct ibv_wc *wc)
{
    struct queue_pair *pair = request->sender;
    struct request *oldest;

    if (!pair->qp)
        return false;
    if (profile->blames_oldest && wc->status != IBV_WC_SUCCESS)
        request = pair->oldest;
    wc->wr_id = request->id;
    do {
        oldest = pair->oldest;
        pair->oldest = oldest->next;
        pair->outstanding--;
        /* Soft-RoCE has yet to flush a request that was blamed in place of another. */
        if (wc->status == IBV_WC_SUCCESS && oldest != request)
            free(oldest);
    } while (oldest != request);
    if (wc->status == IBV_WC_SUCCESS)
        free(request);
    if (!pair->oldest)
        pair->end = &pair->oldest;
    return true;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
    int count = 0;

    pthread_mutex_lock(&lock);
    while (count < room && soft.poll_cq(cq, 1, &wc[count]) == 1) {
        struct request *request = (struct request *)(uintptr_t)wc[count].wr_id;

        if (!request->sender)
            complete_receive(request, &wc[count++]);
        else if (complete_send(request, &wc[count]))
            count++;
    }
    pthread_mutex_unlock(&lock);
    return count;
}

/* Devices and ports */

struct ibv_device **ibv_get_device_list(int *count)
{
    static bool asked;

    /* libibverbs reads the variable once, at the first call. */
    if (!__atomic_exchange_n(&asked, true, __ATOMIC_SEQ_CST))
        may_destroy_after_removal = getenv("RDMAV_ALLOW_DISASSOC_DESTROY");
    return REAL(ibv_get_device_list)(count);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);

    if (!context)
        return NULL;
    pthread_mutex_lock(&lock);
    if (!soft.poll_cq)
        soft = context->ops;
    pthread_mutex_unlock(&lock);
    context->ops.post_send = post_send;
    context->ops.post_recv = post_recv;
    context->ops.post_srq_recv = post_srq_recv;
    context->ops.poll_cq = poll_cq;
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    int error = REAL(ibv_query_device)(context, attr);

    attr->vendor_id = profile->vendor;
    attr->max_sge = attr->max_sge_rd = profile->max_sge;
    attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = 16;
    if (profile->no_srq)
        attr->max_srq = attr->max_srq_wr = attr->max_srq_sge = 0;
    if (profile->no_atomics)
        attr->atomic_cap = IBV_ATOMIC_NONE;
    return error;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out)
{
    struct ibv_port_attr *attr = (struct ibv_port_attr *)out;
    int error = REAL(ibv_query_port)(context, port, out);

    attr->gid_tbl_len = 16;
    if (profile->virtual_function) {
        attr->link_layer = IBV_LINK_LAYER_INFINIBAND;
        attr->flags |= IBV_QPF_GRH_REQUIRED;
        attr->lid = LID;
        attr->gid_tbl_len = 1;
        attr->pkey_tbl_len = PKEYS;
    }
    return error;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    if (!profile->virtual_function)
        return REAL(ibv_query_pkey)(context, port, index, pkey);
    if (index >= PKEYS)
        return -1;
    *pkey = htobe16(pkeys[index]);
    return 0;
}

/* Objects */

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                               int access)
{
    struct ibv_mr *mr = REAL(ibv_reg_mr_iova)(pd, addr, length, iova, access);
    struct region *region;

    if (!mr)
        return NULL;
    region = allocate(sizeof(*region));
    pthread_mutex_lock(&lock);
    *region = (struct region){mr, iova, regions};
    regions = region;
    pthread_mutex_unlock(&lock);
    return mr;
}

static uint64_t power_of_two(uint64_t least)
{
    uint64_t power = 1;

    while (power < least)
        power *= 2;
    return power;
}

/* What mlx5 allocates and pins for a reliable queue pair. */
static uint64_t queue_bytes(const struct ibv_qp_cap *cap)
{
    uint64_t gather = 16 * cap->max_send_sge;
    uint64_t inlined = cap->max_inline_data ? cap->max_inline_data + 4 : 0;
    uint64_t entry = (192 + (gather > inlined ? gather : inlined) + 63) / 64 * 64;

    return power_of_two(entry * cap->max_send_wr) +
           power_of_two(16 * cap->max_recv_sge) * power_of_two(cap->max_recv_wr);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    const char *limit = getenv("ADAPTER_QUEUE_LIMIT");
    struct ibv_qp_cap cap = attr->cap;
    struct queue_pair *pair;
    struct ibv_qp *qp;

    if (profile->no_datagrams && attr->qp_type == IBV_QPT_UD)
        return refuse(EOPNOTSUPP);
    if ((int)cap.max_send_sge > profile->max_sge || (int)cap.max_recv_sge > profile->max_sge)
        return refuse(EINVAL);
    if (cap.max_inline_data > profile->max_inline) {
        if (profile->excess_inline != CUT)
            return profile->excess_inline == REFUSED ? refuse(EINVAL) : NULL;
        cap.max_inline_data = profile->max_inline;
    }
    if (limit && queue_bytes(&cap) > strtoull(limit, NULL, 10))
        return refuse(ENOMEM);
    qp = REAL(ibv_create_qp)(pd, attr);
    if (!qp)
        return NULL;
    if (profile->in_order && attr->qp_type == IBV_QPT_RC)
        fprintf(stderr, "adapter: %u sends pin %lu KiB\n", cap.max_send_wr, queue_bytes(&cap) >> 10);
    attr->cap = cap;
    pair = allocate(sizeof(*pair));
    pthread_mutex_lock(&lock);
    *pair = (struct queue_pair){.qp = qp, .next = queue_pairs, .cap = cap, .end = &pair->oldest};
    queue_pairs = pair;
    pthread_mutex_unlock(&lock);
    return qp;
}

static bool is_valid_path(const struct ibv_ah_attr *path)
{
    return !profile->virtual_function || (path->is_global && path->dlid == LID);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    struct ibv_qp_attr passed = *attr;
    struct queue_pair *pair;

    if (mask & IBV_QP_AV && !is_valid_path(&attr->ah_attr))
        return EINVAL;
    if (profile->virtual_function) {
        if (mask & IBV_QP_PKEY_INDEX && attr->pkey_index >= PKEYS)
            return EINVAL;
        pthread_mutex_lock(&lock);
        pair = find_queue_pair(qp);
        if (mask & IBV_QP_PKEY_INDEX)
            pair->pkey = pkeys[attr->pkey_index];
        if (mask & IBV_QP_AV)
            pair->path = attr->ah_attr;
        pthread_mutex_unlock(&lock);
        passed.pkey_index = 0;
    }
    return REAL(ibv_modify_qp)(qp, &passed, mask);
}

int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
    (void)opcode;
    return profile->in_order && !flags && qp->state == IBV_QPS_RTS;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    if (!is_valid_path(attr))
        return refuse(EINVAL);
    pthread_mutex_lock(&lock);
    last_address = *attr;
    pthread_mutex_unlock(&lock);
    return REAL(ibv_create_ah)(pd, attr);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    return profile->no_srq ? refuse(EOPNOTSUPP) : REAL(ibv_create_srq)(pd, attr);
}

/* The kernel takes a real adapter from its users at once, and answers them EIO from then on. */
static bool cannot_destroy(struct ibv_context *context)
{
    return !may_destroy_after_removal && access(context->device->dev_path, F_OK);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    if (cannot_destroy(qp->context))
        return EIO;
    pthread_mutex_lock(&lock);
    find_queue_pair(qp)->qp = NULL;
    pthread_mutex_unlock(&lock);
    return REAL(ibv_destroy_qp)(qp);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    struct region **link = &regions, *region;

    if (cannot_destroy(mr->context))
        return EIO;
    pthread_mutex_lock(&lock);
    while ((*link)->mr != mr)
        link = &(*link)->next;
    region = *link;
    *link = region->next;
    pthread_mutex_unlock(&lock);
    free(region);
    return REAL(ibv_dereg_mr)(mr);
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    return cannot_destroy(cq->context) ? EIO : REAL(ibv_destroy_cq)(cq);
}
