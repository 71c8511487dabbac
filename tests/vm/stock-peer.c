/*
 * The stock end of tests/suites/stock-peers.sh: a DAT program. our-peer.rs is the other end, and
 * says what the two do.
 *
 *   stock-peer IA SERVICE           listens
 *   stock-peer IA SERVICE ADDRESS   connects to an IPv4 address, or to mcm:HEX
 */
#define DAT_EXTENSIONS 1
#include <arpa/inet.h>
#include <dat2/udat.h>
#include <dat2/dat_ib_extensions.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PART 16384
#define PATIENCE_US 60000000
#define ADDRESS_LEN 28
#define REMOTE_LEN 12
/* DAT passes the four bytes on as they are, and our library reads them in network order. */
#define IMMEDIATE htonl(0x11223344)

enum part { SOURCE, WRITTEN, WRITTEN_IMM, READ, RECEIVED, PARTS };

static const int private_len[] = {68, 68, 20};
static unsigned char memory[PARTS][PART];
static DAT_IA_HANDLE ia;
static DAT_PZ_HANDLE pz;
static DAT_EVD_HANDLE requests, connections, sends, receives;
static DAT_LMR_CONTEXT lkey;
static DAT_RMR_CONTEXT rkey;
static bool listens;

#define CHECK(condition) check(condition, #condition, __LINE__)
#define CALL(call) expect(call, DAT_SUCCESS, #call, __LINE__)
#define EXPECT(got, wanted) expect(got, wanted, #got " == " #wanted, __LINE__)

static void expect(unsigned long got, unsigned long wanted, const char *what, int line)
{
    if (got != wanted) {
        fprintf(stderr, "line %d: %s: got %#lx, expected %#lx\n", line, what, got, wanted);
        exit(1);
    }
}

static void check(bool holds, const char *what, int line)
{
    expect(holds, true, what, line);
}

static unsigned char pattern(bool of_listener, int round, int i)
{
    return (unsigned char)(i % 251 + round * 3 + (of_listener ? 100 : 1));
}

static void fill(unsigned char *bytes, int len, int round)
{
    for (int i = 0; i < len; i++)
        bytes[i] = pattern(listens, round, i);
}

static bool is_from_peer(const unsigned char *bytes, int from, int len, int round)
{
    for (int i = from; i < len; i++)
        if (bytes[i] != pattern(!listens, round, i))
            return false;
    return true;
}

static DAT_EVENT next(DAT_EVD_HANDLE evd)
{
    DAT_EVENT event;
    DAT_COUNT more;

    CALL(dat_evd_wait(evd, PATIENCE_US, 1, &event, &more));
    return event;
}

static DAT_LMR_TRIPLET *local(enum part part)
{
    static DAT_LMR_TRIPLET triplet;

    triplet = (DAT_LMR_TRIPLET){
        .virtual_address = (uintptr_t)memory[part], .segment_length = PART, .lmr_context = lkey};
    return &triplet;
}

/* Our private data: where our memory is, then the pattern. */
static unsigned char *greeting(int round)
{
    static unsigned char bytes[68];
    uint64_t address = (uintptr_t)memory;

    fill(bytes, sizeof bytes, round);
    memcpy(bytes, &address, 8);
    memcpy(bytes + 8, &rkey, 4);
    return bytes;
}

/* Stock reports the size of a reply's data wrongly, so only the bytes are checked. */
static DAT_RMR_TRIPLET greeted(const unsigned char *bytes, int round)
{
    DAT_RMR_TRIPLET remote = {.segment_length = PART};

    CHECK(bytes && is_from_peer(bytes, REMOTE_LEN, private_len[round], round));
    memcpy(&remote.virtual_address, bytes, 8);
    memcpy(&remote.rmr_context, bytes + 8, 4);
    return remote;
}

static DAT_EP_HANDLE endpoint(int round)
{
    DAT_EP_ATTR attr = {
        .service_type = DAT_SERVICE_TYPE_RC, .max_message_size = PART, .max_rdma_size = PART,
        .max_recv_dtos = 8, .max_request_dtos = 8, .max_recv_iov = 1, .max_request_iov = 1,
        .max_rdma_read_in = 4, .max_rdma_read_out = 4};
    DAT_EP_HANDLE ep;

    memset(memory, 0, sizeof memory);
    fill(memory[SOURCE], PART, round);
    CALL(dat_ep_create(ia, pz, receives, sends, connections, &attr, &ep));
    return ep;
}

static void post_receives(DAT_EP_HANDLE ep)
{
    for (int i = 0; i < 2; i++)
        CALL(dat_ep_post_recv(ep, 1, local(RECEIVED), (DAT_DTO_COOKIE){0}, 0));
}

static DAT_EVENT completed(DAT_EVD_HANDLE evd)
{
    DAT_EVENT event = next(evd);

    EXPECT(event.event_data.dto_completion_event_data.status, DAT_DTO_SUCCESS);
    return event;
}

static void send_source(DAT_EP_HANDLE ep)
{
    CALL(dat_ep_post_send(ep, 1, local(SOURCE), (DAT_DTO_COOKIE){0}, 0));
    completed(sends);
}

static void exchange(DAT_EP_HANDLE ep, DAT_RMR_TRIPLET source, int round)
{
    DAT_RMR_TRIPLET written = source, written_imm = source;
    DAT_DTO_COOKIE cookie = {0};
    DAT_IB_EXTENSION_EVENT_DATA extension;
    bool leaves = listens == (round == 2);
    DAT_EVENT event;

    written.virtual_address += WRITTEN * PART;
    written_imm.virtual_address += WRITTEN_IMM * PART;
    CALL(dat_ep_post_rdma_write(ep, 1, local(SOURCE), cookie, &written, 0));
    CALL(dat_ib_post_rdma_write_immed(ep, 1, local(SOURCE), cookie, &written_imm, IMMEDIATE, 0));
    CALL(dat_ep_post_rdma_read(ep, 1, local(READ), cookie, &source, 0));
    for (int i = 0; i < 3; i++)
        completed(sends);
    if (!leaves)
        send_source(ep);

    event = completed(receives);
    memcpy(&extension, event.event_extension_data, sizeof extension);
    EXPECT(extension.type, DAT_IB_RDMA_WRITE_IMMED_DATA);
    EXPECT(extension.val.immed.data, IMMEDIATE);
    EXPECT(completed(receives).event_data.dto_completion_event_data.transfered_length, PART);
    for (int part = WRITTEN; part < PARTS; part++)
        EXPECT(is_from_peer(memory[part], 0, PART, round) ? part : -1, part);

    if (leaves) {
        send_source(ep);
        CALL(dat_ep_disconnect(ep, DAT_CLOSE_GRACEFUL_FLAG));
    }
    EXPECT(next(connections).event_number, DAT_CONNECTION_EVENT_DISCONNECTED);
    CALL(dat_ep_free(ep));
    printf("round %d: moved data, and %s disconnected\n", round, leaves ? "we" : "the peer");
}

static void serve(DAT_CONN_QUAL service)
{
    DAT_PSP_HANDLE psp;
    DAT_IA_ATTR attr;

    CALL(dat_psp_create(ia, service, requests, DAT_PSP_CONSUMER_FLAG, &psp));
    CALL(dat_ia_query(ia, NULL, DAT_IA_FIELD_ALL, &attr, 0, NULL));
    printf("listening at mcm:");
    for (int i = 0; i < ADDRESS_LEN; i++)
        printf("%02x", ((unsigned char *)attr.ia_address_ptr)[i]);
    printf("\n");

    for (int round = 0; round < 3; round++) {
        DAT_CR_HANDLE request = next(requests).event_data.cr_arrival_event_data.cr_handle;
        DAT_RMR_TRIPLET remote;
        DAT_CR_PARAM param;
        DAT_EP_HANDLE ep;

        CALL(dat_cr_query(request, DAT_CR_FIELD_ALL, &param));
        EXPECT(param.private_data_size, private_len[round]);
        remote = greeted(param.private_data, round);
        if (round == 0) {
            CALL(dat_cr_reject(request, private_len[round], greeting(round)));
            continue;
        }
        ep = endpoint(round);
        post_receives(ep);
        CALL(dat_cr_accept(request, ep, private_len[round], greeting(round)));
        EXPECT(next(connections).event_number, DAT_CONNECTION_EVENT_ESTABLISHED);
        exchange(ep, remote, round);
    }
    CALL(dat_psp_free(psp));
}

static const unsigned char *dial(DAT_EP_HANDLE ep, struct sockaddr_storage *to,
                                 DAT_CONN_QUAL service, int round, DAT_EVENT_NUMBER outcome)
{
    DAT_EVENT event;

    CALL(dat_ep_connect(ep, (DAT_IA_ADDRESS_PTR)to, service, PATIENCE_US, private_len[round],
                        greeting(round), DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
    event = next(connections);
    EXPECT(event.event_number, outcome);
    return event.event_data.connect_event_data.private_data;
}

static void call(DAT_CONN_QUAL service, const char *text)
{
    struct sockaddr_storage to = {.ss_family = AF_INET};

    if (strncmp(text, "mcm:", 4) == 0) {
        EXPECT(strlen(text), 4 + 2 * ADDRESS_LEN);
        for (int i = 0; i < ADDRESS_LEN; i++)
            EXPECT(sscanf(text + 4 + 2 * i, "%2hhx", (unsigned char *)&to + i), 1);
    } else {
        EXPECT(inet_pton(AF_INET, text, &((struct sockaddr_in *)&to)->sin_addr), 1);
    }

    dial(endpoint(0), &to, service + 1, 0, DAT_CONNECTION_EVENT_NON_PEER_REJECTED);
    printf("refused without a listener\n");
    greeted(dial(endpoint(0), &to, service, 0, DAT_CONNECTION_EVENT_PEER_REJECTED), 0);
    printf("rejected with data\n");
    for (int round = 1; round < 3; round++) {
        DAT_EP_HANDLE ep = endpoint(round);

        post_receives(ep);
        exchange(ep, greeted(dial(ep, &to, service, round, DAT_CONNECTION_EVENT_ESTABLISHED), round),
                 round);
    }
}

int main(int argc, char **argv)
{
    DAT_REGION_DESCRIPTION region = {.for_va = memory};
    DAT_EVD_HANDLE async = DAT_HANDLE_NULL;
    DAT_LMR_HANDLE lmr;

    CHECK(argc == 3 || argc == 4);
    listens = argc == 3;
    setvbuf(stdout, NULL, _IOLBF, 0);
    CALL(dat_ia_open(argv[1], 8, &async, &ia));
    CALL(dat_pz_create(ia, &pz));
    CALL(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CR_FLAG, &requests));
    CALL(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CONNECTION_FLAG, &connections));
    CALL(dat_evd_create(ia, 32, DAT_HANDLE_NULL, DAT_EVD_DTO_FLAG, &sends));
    CALL(dat_evd_create(ia, 32, DAT_HANDLE_NULL, DAT_EVD_DTO_FLAG, &receives));
    CALL(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, region, sizeof memory, pz, DAT_MEM_PRIV_ALL_FLAG,
                        DAT_VA_TYPE_VA, &lmr, &lkey, &rkey, NULL, NULL));
    if (listens)
        serve(strtoul(argv[2], NULL, 10));
    else
        call(strtoul(argv[2], NULL, 10), argv[3]);
    printf("passed\n");
    return 0;
}
