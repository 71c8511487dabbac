/* Handles, queries, service points and the ways in which connections begin and end. */
#include "rig.h"

#include <stdarg.h>

#include <dat2/dat_registry.h>

static void queries_and_contexts(struct rig *rig)
{
    DAT_PZ_PARAM pz;
    DAT_PSP_PARAM psp;
    DAT_EP_PARAM ep;
    DAT_HANDLE_TYPE type;
    DAT_CONTEXT context;
    OK(dat_pz_query(rig->pz, DAT_PZ_FIELD_ALL, &pz));
    CHECK(pz.ia_handle == rig->ia);
    OK(dat_psp_query(rig->psp, DAT_PSP_FIELD_ALL, &psp));
    CHECK(psp.conn_qual == rig->service && psp.evd_handle == rig->requests);
    connect_rig(rig);
    OK(dat_ep_query(rig->passive.ep, DAT_EP_FIELD_ALL, &ep));
    CHECK(ep.ep_state == DAT_EP_STATE_CONNECTED && ep.local_port_qual == rig->service);
    CHECK(ep.remote_ia_address_ptr->sa_family == AF_INET);
    OK(dat_get_handle_type(rig->psp, &type));
    CHECK(type == DAT_HANDLE_TYPE_PSP);
    OK(dat_set_consumer_context(rig->ia, cookie(9)));
    OK(dat_get_consumer_context(rig->ia, &context));
    CHECK(context.as_64 == 9);
}

static void misuse_is_refused(struct rig *rig)
{
    char data[100] = {0};
    struct sockaddr local = {.sa_family = AF_UNIX};
    DAT_PSP_HANDLE psp;
    DAT_EP_HANDLE ep = rig->active.ep;
    GIVES(dat_pz_free(rig->pz), DAT_INVALID_STATE);
    GIVES(dat_evd_free(rig->requests), DAT_INVALID_STATE);
    GIVES(dat_ep_free(rig->pz), DAT_INVALID_HANDLE);
    GIVES(dat_pz_create(rig->ia, NULL), DAT_INVALID_PARAMETER);
    GIVES(dat_psp_create(rig->ia, rig->service, rig->requests, 0, &psp), DAT_CONN_QUAL_IN_USE);
    GIVES(dat_psp_create(rig->ia, 5, rig->async, 0, &psp), DAT_INVALID_HANDLE);
    GIVES(dat_ep_connect(ep, &local, 5, PATIENCE, 0, NULL, 0, 0), DAT_INVALID_ADDRESS);
    GIVES(dat_ep_connect(ep, rig->address, 5, PATIENCE, 100, data, 0, 0), DAT_INVALID_PARAMETER);
    GIVES(dat_ep_post_send(ep, 0, NULL, cookie(0), 0), DAT_INVALID_STATE);
    GIVES(dat_ep_disconnect(ep, DAT_CLOSE_ABRUPT_FLAG), DAT_INVALID_STATE);
    OK(dat_ep_free(ep));
    GIVES(dat_ep_free(ep), DAT_INVALID_HANDLE);
}

static void what_is_missing_says_so(struct rig *rig)
{
    DAT_HANDLE made;
    DAT_EP_ATTR datagrams = {.service_type = (DAT_SERVICE_TYPE)DAT_IB_SERVICE_TYPE_UD};
    DAT_PROVIDER_ATTR provider;
    void **table = *(void ***)rig->pz;
    for (size_t i = 2; i < sizeof(DAT_PROVIDER) / sizeof *table; i++)
        CHECK(table[i]);
    GIVES(dat_rmr_create(rig->pz, &made), DAT_NOT_IMPLEMENTED);
    GIVES(dat_ep_create(rig->ia, rig->pz, NULL, NULL, NULL, &datagrams, &made), DAT_NOT_IMPLEMENTED);
    GIVES(dat_extension_op(rig->active.ep, DAT_IB_UD_SEND_OP), DAT_NOT_IMPLEMENTED);
    OK(dat_ia_query(rig->ia, NULL, 0, NULL, DAT_PROVIDER_FIELD_ALL, &provider));
    for (int i = 0; i < provider.num_provider_specific_attr; i++)
        CHECK(strcmp(provider.provider_specific_attr[i].name, DAT_IB_ATTR_UD) != 0);
}

static void rejects_and_a_timeout(struct rig *rig)
{
    dial(rig, rig->service);
    OK(dat_cr_reject(ARRIVAL(rig->requests).cr_handle, 5, "busy"));
    DAT_EVENT event = NEXT(rig->active.connections, DAT_CONNECTION_EVENT_PEER_REJECTED);
    CHECK(strcmp(event.event_data.connect_event_data.private_data, "busy") == 0);

    OK(dat_ep_reset(rig->active.ep));
    OK(dat_ep_connect(rig->active.ep, rig->address, rig->service, 200000, 0, NULL, 0, 0));
    NEXT(rig->active.connections, DAT_CONNECTION_EVENT_TIMED_OUT);

    OK(dat_psp_free(rig->psp));
    dial(rig, rig->service);
    NEXT(rig->active.connections, DAT_CONNECTION_EVENT_NON_PEER_REJECTED);
}

static void giving_up_a_handshake(struct rig *rig)
{
    dial(rig, rig->service);
    (void)ARRIVAL(rig->requests);
    OK(dat_ep_disconnect(rig->active.ep, DAT_CLOSE_ABRUPT_FLAG));
    NEXT(rig->active.connections, DAT_CONNECTION_EVENT_DISCONNECTED);
}

static void reset_and_connect_again(struct rig *rig)
{
    for (uint64_t round = 0; round < 3; round++) {
        OK(dat_ep_post_recv(rig->passive.ep, 0, NULL, cookie(round), 0));
        OK(dat_ep_post_recv(rig->passive.ep, 0, NULL, cookie(99), 0));
        connect_rig(rig);
        GIVES(dat_ep_reset(rig->active.ep), DAT_INVALID_STATE);
        OK(dat_ep_post_send(rig->active.ep, 0, NULL, cookie(0), DAT_COMPLETION_SUPPRESS_FLAG));
        OK(dat_ep_disconnect(rig->active.ep, DAT_CLOSE_GRACEFUL_FLAG));
        DAT_DTO_COMPLETION_EVENT_DATA done = DONE(rig->passive.transfers);
        CHECK(done.status == DAT_DTO_SUCCESS && done.user_cookie.as_64 == round);
        CHECK(DONE(rig->passive.transfers).status == DAT_DTO_ERR_FLUSHED);
        NEXT(rig->active.connections, DAT_CONNECTION_EVENT_DISCONNECTED);
        NEXT(rig->passive.connections, DAT_CONNECTION_EVENT_DISCONNECTED);
        OK(dat_ep_post_send(rig->active.ep, 0, NULL, cookie(0), 0));
        CHECK(DONE(rig->active.transfers).status == DAT_DTO_ERR_FLUSHED);
        OK(dat_ep_reset(rig->active.ep));
        OK(dat_ep_reset(rig->passive.ep));
    }
}

static void a_duplicate_connection(struct rig *rig)
{
    DAT_EP_HANDLE first = rig->active.ep;
    connect_rig(rig);
    rig->active = new_end(rig);
    rig->passive = new_end(rig);
    OK(dat_ep_dup_connect(rig->active.ep, first, PATIENCE, 0, NULL, 0));
    OK(dat_cr_accept(ARRIVAL(rig->requests).cr_handle, rig->passive.ep, 0, NULL));
    await_connection(rig);
}

static void a_reserved_service_point(struct rig *rig)
{
    DAT_RSP_HANDLE rsp;
    DAT_RSP_PARAM param;
    OK(dat_rsp_create(rig->ia, 31500, rig->passive.ep, rig->requests, &rsp));
    OK(dat_rsp_query(rsp, DAT_RSP_FIELD_ALL, &param));
    CHECK(param.ep_handle == rig->passive.ep && state_of(param.ep_handle) == DAT_EP_STATE_RESERVED);
    dial(rig, 31500);
    OK(dat_cr_accept(ARRIVAL(rig->requests).cr_handle, NULL, 0, NULL));
    await_connection(rig);
    OK(dat_rsp_free(rsp));
    CHECK(state_of(rig->passive.ep) == DAT_EP_STATE_CONNECTED);
}

static void an_endpoint_made_by_the_provider(struct rig *rig)
{
    DAT_CR_PARAM request;
    DAT_EP_PARAM settings = {.pz_handle = rig->pz, .connect_evd_handle = rig->passive.connections};
    OK(dat_psp_create_any(rig->ia, &rig->service, rig->requests, DAT_PSP_PROVIDER_FLAG, &rig->psp));
    dial(rig, rig->service);
    DAT_CR_HANDLE cr = ARRIVAL(rig->requests).cr_handle;
    OK(dat_cr_query(cr, DAT_CR_FIELD_ALL, &request));
    OK(dat_ep_modify(request.local_ep_handle,
                     DAT_EP_FIELD_PZ_HANDLE | DAT_EP_FIELD_CONNECT_EVD_HANDLE, &settings));
    OK(dat_cr_accept(cr, NULL, 0, NULL));
    await_connection(rig);
    CHECK(state_of(request.local_ep_handle) == DAT_EP_STATE_CONNECTED);
}

static void a_graceful_close(struct rig *rig)
{
    GIVES(dat_ia_close(rig->ia, DAT_CLOSE_GRACEFUL_FLAG), DAT_INVALID_STATE);
    struct end ends[] = {rig->active, rig->passive};
    for (int i = 0; i < 2; i++) {
        OK(dat_ep_free(ends[i].ep));
        OK(dat_evd_free(ends[i].transfers));
        OK(dat_evd_free(ends[i].connections));
    }
    OK(dat_psp_free(rig->psp));
    OK(dat_evd_free(rig->requests));
    OK(dat_pz_free(rig->pz));
    OK(dat_ia_close(rig->ia, DAT_CLOSE_GRACEFUL_FLAG));
    rig->ia = NULL;
}

const struct test connection_tests[] = {
    TEST(queries_and_contexts),
    TEST(misuse_is_refused),
    TEST(what_is_missing_says_so),
    TEST(rejects_and_a_timeout),
    TEST(giving_up_a_handshake),
    TEST(reset_and_connect_again),
    TEST(a_duplicate_connection),
    TEST(a_reserved_service_point),
    TEST(an_endpoint_made_by_the_provider),
    TEST(a_graceful_close),
    {0},
};
