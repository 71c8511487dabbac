/*
 * Lets uDAPL's stock UCM provider run on RoCE, between programs of one host.
 *
 *   cc -shared -fPIC -o ucm-shim.so ucm-shim.c -ldl -Wl,--no-as-needed -libverbs
 *   LD_PRELOAD=./ucm-shim.so dtest -P ucm
 *
 * UCM addresses its datagrams by LID alone, which RoCE refuses. The shim gives such an address
 * the port's own GID 0 as its destination. It also reports a LID for a port that has none, since
 * dtest refuses LID 0: UCM_SHIM_LID, or 1. No connection code of the provider is touched.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

static int (*real_query_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *, size_t);

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                      size_t size)
{
    int error = real_query_port(context, port, attr, size);
    const char *lid = getenv("UCM_SHIM_LID");

    if (!error && attr->lid == 0)
        attr->lid = lid ? (uint16_t)atoi(lid) : 1;
    return error;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *(*real)(struct ibv_device *) =
        dlvsym(RTLD_NEXT, "ibv_open_device", "IBVERBS_1.1");
    struct ibv_context *context = real(device);
    struct verbs_context *verbs = context ? verbs_get_ctx(context) : NULL;

    /* ibv_query_port is inline, and calls through this pointer. */
    if (verbs && verbs->query_port) {
        real_query_port = verbs->query_port;
        verbs->query_port = query_port;
    }
    return context;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    struct ibv_ah *(*real)(struct ibv_pd *, struct ibv_ah_attr *) =
        dlvsym(RTLD_NEXT, "ibv_create_ah", "IBVERBS_1.1");
    struct ibv_ah_attr routed = *attr;

    if (!routed.is_global) {
        routed.is_global = 1;
        routed.grh = (struct ibv_global_route){.hop_limit = 64};
        if (ibv_query_gid(pd->context, routed.port_num, 0, &routed.grh.dgid)) {
            errno = EINVAL;
            return NULL;
        }
    }
    return real(pd, &routed);
}
