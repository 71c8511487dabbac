// libmpxy: RDMA through mpxyd, for processes without an adapter.
//
// Results.  A call returns 0 or a count, or else a negative MPXY_E code. mpxy_last_error() then
//           gives the cause in words.
// Structs.  Each starts with its size, which you set, also where the library fills in the rest.
//           Zero is the default of every other field. MPXY_NEW does both.
// Handles.  They are uint32_t, never 0, and belong to one client. A stale one gives MPXY_EINVAL.
// Threads.  Any thread may make any call at any time, but for mpxy_close, which must come last.
// Buffers.  Memory that a request names is the library's until its completion is taken; for an
//           unsignaled request, until that of a later one on its queue. Everything else that you
//           pass, inline data included, is copied before the call returns.
// fork.     A child cannot use its parent's clients (MPXY_EFORKED). It may close them, and open
//           its own.
// Timeouts. They count milliseconds. 0 does not wait, and a negative one waits for ever.
//
// Generated from the Rust source: UPDATE_HEADER=1 cargo test -p mpxy

#ifndef MPXY_H
#define MPXY_H

#include <stddef.h>
#include <stdint.h>

// An initialiser: struct mpxy_work work = MPXY_NEW(mpxy_work, .qp = qp, .op = MPXY_OP_SEND);
#define MPXY_NEW(type, ...) {.size = sizeof(struct type), __VA_ARGS__}

// Rises when calls, fields or constants are added. Nothing is ever removed from `libmpxy.so.1`.
#define MPXY_API_VERSION 2

// RDMA reads.
#define MPXY_CAP_READ 1

// Atomics in a staged domain; of a peer, atomics at all.
#define MPXY_CAP_ATOMIC 2

// Atomics in a direct domain, which the device has to do.
#define MPXY_CAP_DIRECT_ATOMIC 4

// Shared receive queues.
#define MPXY_CAP_SRQ 8

// The port is an RDMA adapter's, and not the tcp fabric.
#define MPXY_CAP_ADAPTER 16

// A write's last byte lands last in a direct domain too. In a staged one it always does.
#define MPXY_CAP_IN_ORDER 32

// The proxy's own connection protocol, with 64 bytes of private data.
#define MPXY_MCM 0

// uDAPL's socket protocol, with 68. It needs a direct domain.
#define MPXY_SCM 1

// uDAPL's datagram protocol, likewise.
#define MPXY_UCM 2

// A bad argument, an unknown handle or the wrong state.
#define MPXY_EINVAL -1

// No such device, or its port is down.
#define MPXY_ENODEVICE -2

// The service is taken.
#define MPXY_EINUSE -3

// Something still uses the object.
#define MPXY_EBUSY -4

// One of the daemon's limits is reached.
#define MPXY_ELIMIT -5

// The system is out of memory, locked memory, descriptors or threads.
#define MPXY_ERESOURCES -6

// This daemon, device, domain, peer or library cannot do that.
#define MPXY_EUNSUPPORTED -7

// The memory cannot be served: unmapped, a device's, or an unsealed descriptor.
#define MPXY_EMEMORY -8

// The daemon is draining or stopping.
#define MPXY_ESHUTDOWN -9

// This user may not do that.
#define MPXY_EDENIED -10

// The connection failed while in use.
#define MPXY_EBROKEN -11

// No daemon answers at the socket.
#define MPXY_ENODAEMON -12

// The daemon has died or dropped this client. Close it, and open a new one.
#define MPXY_EGONE -13

// The client belongs to the parent of this forked process.
#define MPXY_EFORKED -14

// A wait ran out of time.
#define MPXY_ETIMEDOUT -15

// The send or receive queue holds as many requests as its depth.
#define MPXY_EFULL -16

// The message is longer than the daemon allows.
#define MPXY_ETOOLONG -17

// A handshake failed; see `mpxy_qp_query`.
#define MPXY_ECONNECT -18

// The connection ended in order.
#define MPXY_EDISCONNECTED -19

// A defect in the library.
#define MPXY_EINTERNAL -20

// Inbound data passes through the daemon. Any memory can receive and be a peer's target.
#define MPXY_STAGED 0

// The fabric places inbound data, in shared memory only. The fastest, and what SCM and UCM need.
#define MPXY_DIRECT 1

// Memory that the daemon maps too. It is never copied on the way, and no forked child has it.
#define MPXY_SHARED 0

// Private memory, which the library copies to and from the daemon.
#define MPXY_ORDINARY 1

// Receives and reads may land in the region. The next and the last imply it.
#define MPXY_LOCAL_WRITE 1

// Peers may write it.
#define MPXY_REMOTE_WRITE 2

// Peers may read it.
#define MPXY_REMOTE_READ 4

// Peers may apply atomics to it.
#define MPXY_REMOTE_ATOMIC 8

// A queue pair with one peer, to which every request arrives in order or fails.
#define MPXY_RELIABLE 0

// One that sends datagrams to any other of its kind, and is ready when created. A datagram is
// dropped if it finds no receive or has the wrong Q_Key.
#define MPXY_DATAGRAM 1

// The bytes in front of a datagram in its receive, which count in the length: an IPv6 header.
#define MPXY_DATAGRAM_HEADER 40

// The states of verbs. A reliable queue pair is created in `MPXY_STATE_INIT`.
#define MPXY_STATE_RESET 0

#define MPXY_STATE_INIT 1

#define MPXY_STATE_READY_TO_RECEIVE 2

#define MPXY_STATE_READY_TO_SEND 3

#define MPXY_STATE_ERROR 4

// The queue pair has had no connection.
#define MPXY_QP_IDLE 0

// A handshake is under way.
#define MPXY_QP_CONNECTING 1

// It is established.
#define MPXY_QP_CONNECTED 2

// Its connection failed or is over. It can connect again.
#define MPXY_QP_ENDED 3

// The peer's program rejected the request.
#define MPXY_OUTCOME_REJECTED 1

// The peer's daemon refused it, or nothing listens.
#define MPXY_OUTCOME_REFUSED 2

// One of the two sides failed.
#define MPXY_OUTCOME_BROKEN 3

// Time ran out.
#define MPXY_OUTCOME_TIMED_OUT 4

// The peer cannot be reached.
#define MPXY_OUTCOME_UNREACHABLE 5

// With `MPXY_EBROKEN`: the peer is still there, and ended the connection abruptly.
#define MPXY_OUTCOME_ABORTED 6

// A request has ended. Any failure ends the connection and flushes what follows.
#define MPXY_EVENT_COMPLETION 1

// A peer wants to connect: answer with `mpxy_accept` or `mpxy_reject`.
#define MPXY_EVENT_REQUEST 2

// A queue pair is connected.
#define MPXY_EVENT_ESTABLISHED 3

// Its handshake failed, or its connection is over. This follows its flushes.
#define MPXY_EVENT_ENDED 4

// The port's link came up or went down.
#define MPXY_EVENT_PORT 5

// The daemon is about to drop this client, or has died.
#define MPXY_EVENT_CLOSING 6

// From `mpxy_queue_notify`.
#define MPXY_EVENT_USER 7

// The peer has accepted a bare id: answer with `mpxy_id_ready`.
#define MPXY_EVENT_REPLIED 8

// The daemon waits for its clients to leave, and listeners get no more requests.
#define MPXY_EVENT_DRAINING 9

// A receive's `value` is an immediate.
#define MPXY_WITH_IMMEDIATE 1

// Its sender set `MPXY_SOLICITED`.
#define MPXY_WAS_SOLICITED 2

// Call back once, for the next event.
#define MPXY_ARM_NEXT 0

// The same, but not for a successful completion unless it is of a solicited receive.
#define MPXY_ARM_SOLICITED 1

// A completion's status, numbered as in verbs. `mpxy_strstatus` explains each.
#define MPXY_STATUS_SUCCESS 0

#define MPXY_STATUS_LOCAL_LENGTH 1

#define MPXY_STATUS_LOCAL_OPERATION 2

#define MPXY_STATUS_LOCAL_PROTECTION 4

#define MPXY_STATUS_FLUSHED 5

#define MPXY_STATUS_BAD_RESPONSE 7

#define MPXY_STATUS_REMOTE_INVALID_REQUEST 9

#define MPXY_STATUS_REMOTE_ACCESS 10

#define MPXY_STATUS_REMOTE_OPERATION 11

#define MPXY_STATUS_RETRIES_EXCEEDED 12

#define MPXY_STATUS_RNR_RETRIES_EXCEEDED 13

#define MPXY_STATUS_GENERAL 21

#define MPXY_OP_SEND 0

#define MPXY_OP_WRITE 1

// A write that also uses up one of the peer's receives, to deliver 32 bits.
#define MPXY_OP_WRITE_IMM 2

#define MPXY_OP_READ 3

// The atomics work on 8 aligned bytes, and complete with the old value. Given one segment of 8
// bytes, they store it there too.
#define MPXY_OP_FETCH_ADD 4

#define MPXY_OP_COMPARE_SWAP 5

// A send that also delivers 32 bits. It completes as `MPXY_OP_SEND`.
#define MPXY_OP_SEND_IMM 6

// These two appear only in completions.
#define MPXY_OP_RECEIVE 128

#define MPXY_OP_RECEIVE_IMM 129

// Report the request only if it fails.
#define MPXY_UNSIGNALED 1

// Start it only once earlier reads and atomics have completed.
#define MPXY_FENCE 2

// The receive that it uses up reports `MPXY_WAS_SOLICITED`.
#define MPXY_SOLICITED 4

// One attachment to the daemon.
struct mpxy_client;

// Timers and path settings, numbered as in verbs. The daemon's config overrides them.
struct mpxy_path {
    uint32_t size;
    uint8_t ack_timer;
    uint8_t ack_retry;
    uint8_t rnr_timer;
    uint8_t rnr_retry;
    // Not 0 to use a GRH on InfiniBand too.
    uint8_t global;
    uint8_t hop_limit;
    uint8_t traffic_class;
    uint8_t service_level;
    uint8_t pkey_index;
    // 0 for the port's.
    uint8_t mtu;
    // Not 0 to apply `mtu` also to a peer that states none.
    uint8_t mtu_forced;
    uint8_t reserved;
};

// How to reach the daemon, and which of its ports to use.
struct mpxy_open_options {
    uint32_t size;
    // The port on the device; 0 for the first active one.
    uint32_t port;
    // Null for `MPXYD_SOCKET`, the user's own default, then `/run/mpxyd/mpxyd.sock`.
    const char *socket;
    // Null for the first active one.
    const char *device;
    // What `mpxyd status` calls this client; null for the program's name.
    const char *name;
    // Null for what `mpxy_default_path` gives.
    const struct mpxy_path *path;
};

// What the daemon and its port can do.
struct mpxy_info {
    uint32_t size;
    // `MPXY_CAP` bits.
    uint32_t capabilities;
    // Bytes.
    uint32_t max_message;
    // Bytes of `inline_data`.
    uint32_t max_inline;
    uint32_t max_segments;
    uint32_t max_send_depth;
    uint32_t max_receive_depth;
    uint32_t max_qps;
    uint32_t max_regions;
    // The port's number on its device.
    uint32_t port;
    // Whether its link is up.
    uint32_t active;
    // Bytes.
    uint32_t mtu;
    char device[64];
    // The daemon's `ADDR:PORT`, which peers connect to.
    char listen[80];
    // The port's raw addresses, which peers can connect to as well.
    char mcm_address[64];
    char ucm_address[64];
    char socket[112];
    // Bytes in a datagram.
    uint32_t max_datagram;
    // Whom the daemon takes this client for. The tenant is empty for the default one.
    uint32_t uid;
    char user[64];
    char tenant[64];
};

// How to listen.
struct mpxy_listen_options {
    uint32_t size;
    // `MPXY_MCM`, `MPXY_SCM` or `MPXY_UCM`.
    uint32_t dialect;
    // Requests that may wait for an answer; 0 for 1024.
    uint32_t backlog;
};

// How to connect.
struct mpxy_connect_options {
    uint32_t size;
    // `MPXY_MCM`, `MPXY_SCM` or `MPXY_UCM`.
    uint32_t dialect;
    // When to give up: 0 for 10 s, or negative for when the protocol's retries run out.
    int timeout_ms;
    uint32_t private_len;
    // Bytes for the listener.
    const void *private_data;
};

// The other end of a connection or a request.
struct mpxy_peer {
    uint32_t size;
    uint32_t dialect;
    uint32_t service;
    // `MPXY_CAP_READ` and `MPXY_CAP_ATOMIC`, if it serves them.
    uint32_t capabilities;
    uint32_t private_len;
    // What it gave to `mpxy_connect` or `mpxy_accept`.
    uint8_t private_data[68];
    // Its daemon's raw address.
    char address[64];
    // How logs name it.
    char name[128];
    // Not 0 if its daemon vouches for the next three. The tenant is empty for the default one.
    uint32_t vouched;
    uint32_t uid;
    char user[64];
    char tenant[64];
    // All of an id's private data, of which `private_data` has the start.
    uint8_t id_private_data[224];
};

// Registered memory.
struct mpxy_region {
    uint32_t size;
    // For segments and `mpxy_deregister`.
    uint32_t id;
    // With `(uintptr_t)addr`, what a peer needs to reach it.
    uint32_t key;
    uint32_t reserved;
    void *addr;
    size_t len;
};

// Whole pages of a memfd that has `F_SEAL_SHRINK`. This struct will not grow.
struct mpxy_piece {
    uint64_t offset;
    uint64_t len;
    // It may be closed after the registration.
    int fd;
    uint32_t reserved;
};

// What a queue pair is made of.
struct mpxy_qp_options {
    uint32_t size;
    // Where its completions and events go.
    uint32_t queue;
    // Another queue for the completions of receives.
    uint32_t receive_queue;
    // Another queue for the events of its connection.
    uint32_t event_queue;
    // Requests that may be outstanding; 0 for 256.
    uint32_t send_depth;
    uint32_t receive_depth;
    // A shared receive queue of the same domain, to take receives from.
    uint32_t srq;
    // `MPXY_RELIABLE` or `MPXY_DATAGRAM`.
    uint32_t transport;
    // The Q_Key of the datagrams that it takes.
    uint32_t qkey;
};

// A queue pair and its daemon. Hand it to a peer by any means. This struct will not grow.
struct mpxy_address {
    // The daemon's IP address, IPv4 as `::ffff:a.b.c.d`.
    uint8_t gid[16];
    // The queue pair's 24-bit number.
    uint32_t number;
    // It names the daemon where `gid` is zero.
    uint16_t lid;
    uint16_t reserved;
};

// How far a queue pair's connection has come.
struct mpxy_qp_state {
    uint32_t size;
    // An `MPXY_QP` value. The next five fields are set only for `MPXY_QP_ENDED`.
    uint32_t state;
    // `MPXY_EDISCONNECTED` if it ended in order.
    int error;
    // For `MPXY_ECONNECT` and an abort, an `MPXY_OUTCOME` value.
    uint32_t outcome;
    uint32_t private_len;
    // What the peer gave to `mpxy_reject`.
    uint8_t private_data[68];
    // The cause, with the peer and the phase of a handshake.
    char message[512];
    // An `MPXY_STATE` value.
    uint32_t verbs_state;
    // What peers pair with, or send datagrams to.
    struct mpxy_address address;
    // All of a rejected id's private data, of which `private_data` has the start.
    uint8_t id_private_data[224];
};

// How a reliable queue pair connects by number.
struct mpxy_qp_attributes {
    uint32_t size;
    // From the peer's `mpxy_qp_query`. It may be the queue pair's own.
    struct mpxy_address peer;
    // The `MPXY_REMOTE` rights that the peer lacks through this queue pair, whatever regions allow.
    uint32_t denied;
    // How often a send looks for a receive before it fails, up to 7; 0 for ever.
    uint32_t rnr_tries;
    // The verbs code, 1 to 31, for how long the peer's sends wait between tries; 0 for 0.64 ms.
    uint32_t rnr_timer;
};

// What comes out of a queue. Fields that its type does not use are 0.
struct mpxy_event {
    uint32_t size;
    // An `MPXY_EVENT` value. Skip those that you do not know.
    uint32_t kind;
    // A completion's, as posted; or what `mpxy_queue_notify` was given.
    uint64_t id;
    // An atomic's old value, a receive's immediate, a failure's vendor error, or whether the port
    // is up.
    uint64_t value;
    // 0 for a receive flushed from a shared queue.
    uint32_t qp;
    // A completion's `MPXY_OP` value.
    uint32_t op;
    // A completion's `MPXY_STATUS` value.
    uint32_t status;
    // The bytes that it moved.
    uint32_t len;
    // For `MPXY_EVENT_REQUEST`.
    uint32_t listener;
    uint32_t request;
    // For `MPXY_EVENT_ENDED` and `MPXY_EVENT_CLOSING`: why, as an `MPXY_E` code.
    int error;
    uint32_t reserved;
    // A receive's `MPXY_WITH_IMMEDIATE` and `MPXY_WAS_SOLICITED`.
    uint32_t flags;
    uint32_t reserved2;
    // The sender of a datagram.
    struct mpxy_address source;
};

// A piece of a region. This struct will not grow.
struct mpxy_segment {
    uint32_t region;
    uint32_t len;
    // From the region's first byte.
    uint64_t offset;
};

// A request for the send queue.
struct mpxy_work {
    uint32_t size;
    uint32_t qp;
    // Your name for it; any value.
    uint64_t id;
    // An `MPXY_OP` value.
    uint32_t op;
    // `MPXY_UNSIGNALED`, `MPXY_FENCE` and `MPXY_SOLICITED`.
    uint32_t flags;
    // The local memory: up to 16 segments.
    const struct mpxy_segment *segments;
    // Or for a send or write, up to 256 bytes from anywhere, which are copied at once.
    const void *inline_data;
    uint32_t segment_count;
    uint32_t inline_len;
    uint64_t remote_addr;
    uint32_t remote_key;
    uint32_t immediate;
    // What to add, or to swap in.
    uint64_t operand;
    // What to compare with.
    uint64_t expected;
    // Where a datagram goes. Its Q_Key is `remote_key`.
    const struct mpxy_address *destination;
};

// A buffer for one send, or the slot that one write with immediate uses up.
struct mpxy_receive {
    uint32_t size;
    // Set one of these two.
    uint32_t qp;
    uint32_t srq;
    uint32_t segment_count;
    const struct mpxy_segment *segments;
    // Your name for it; any value.
    uint64_t id;
};

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The `MPXY_API_VERSION` of the library that is loaded.
uint32_t mpxy_api_version(void);

// Fills in the default path settings, for changing some.
int mpxy_default_path(struct mpxy_path *path);

// Attaches to the daemon. `options` may be null.
int mpxy_open(const struct mpxy_open_options *options, struct mpxy_client **client);

// Ends the client's connections at once and frees all that it has, memory from `mpxy_alloc`
// included. Your memory is not touched afterwards. Null is ignored.
void mpxy_close(struct mpxy_client *client);

// Fails once the daemon is gone, or in a forked child.
int mpxy_check(const struct mpxy_client *client);

// Asks the daemon for its capabilities, limits and addresses.
int mpxy_query(const struct mpxy_client *client, struct mpxy_info *info);

// Listens. `queue` gets an `MPXY_EVENT_REQUEST` for each peer. `options` may be null.
int mpxy_listen(const struct mpxy_client *client,
                uint16_t service,
                uint32_t queue,
                const struct mpxy_listen_options *options,
                uint32_t *listener);

// Stops listening. Requests not yet answered stay valid.
int mpxy_unlisten(const struct mpxy_client *client, uint32_t listener);

// Starts connecting, which ends in `MPXY_EVENT_ESTABLISHED` or `MPXY_EVENT_ENDED`. `target` is the
// peer's daemon: `HOST[:PORT]`, where no port means our daemon's, or a raw address. `options` may
// be null.
int mpxy_connect(const struct mpxy_client *client,
                 uint32_t qp,
                 const char *target,
                 uint16_t service,
                 const struct mpxy_connect_options *options);

// Who made a request that has not been answered yet.
int mpxy_request_query(const struct mpxy_client *client, uint32_t request, struct mpxy_peer *peer);

// Starts accepting a request, which ends as connecting does.
int mpxy_accept(const struct mpxy_client *client,
                uint32_t request,
                uint32_t qp,
                const void *private_data,
                size_t private_len);

// Rejects a request.
int mpxy_reject(const struct mpxy_client *client,
                uint32_t request,
                const void *private_data,
                size_t private_len);

// Waits for the handshake, and takes no event. It succeeds if the connection was established, even
// if that has ended since. `peer` may be null.
int mpxy_wait_connected(const struct mpxy_client *client,
                        uint32_t qp,
                        int timeout_ms,
                        struct mpxy_peer *peer);

// Finishes what was posted unless `abrupt`, flushes the rest, and ends in `MPXY_EVENT_ENDED`. Does
// nothing where there is no connection.
int mpxy_disconnect(const struct mpxy_client *client, uint32_t qp, int abrupt);

// Waits until there is no connection, and takes no event. Fails with the cause if the last one did
// not end in order.
int mpxy_wait_disconnected(const struct mpxy_client *client, uint32_t qp, int timeout_ms);

// Creates a bare connection id, which carries no work and only exchanges up to 224 bytes of private
// data with another. It stands for `qp` in the calls above and in `mpxy_qp_query` and
// `mpxy_qp_destroy`, and its events go to `queue`.
int mpxy_id_create(const struct mpxy_client *client, uint32_t queue, uint32_t *id);

// Listens for bare ids, which have service numbers of their own. If `*service` is 0, it gets a
// free one.
int mpxy_id_listen(const struct mpxy_client *client,
                   uint16_t *service,
                   uint32_t queue,
                   uint32_t *listener);

// Who has accepted an id that has had `MPXY_EVENT_REPLIED`, and with what private data.
int mpxy_id_query_reply(const struct mpxy_client *client, uint32_t id, struct mpxy_peer *peer);

// Completes the handshake of an id that has had `MPXY_EVENT_REPLIED`.
int mpxy_id_ready(const struct mpxy_client *client, uint32_t id);

// Why this thread's last failed call failed, and where there is one, the remedy. The text lasts
// until its next failure.
const char *mpxy_last_error(void);

// A few words for an `MPXY_E` code. The text is static.
const char *mpxy_strerror(int code);

// What a completion's status means. The text is static.
const char *mpxy_strstatus(uint32_t status);

// Creates a protection domain. `landing` is `MPXY_STAGED` or `MPXY_DIRECT`.
int mpxy_domain_create(const struct mpxy_client *client, uint32_t landing, uint32_t *domain);

// `MPXY_EBUSY` while it has regions, queue pairs or shared receive queues.
int mpxy_domain_destroy(const struct mpxy_client *client, uint32_t domain);

// Allocates and registers zeroed, page-aligned memory. `kind` is `MPXY_SHARED` or `MPXY_ORDINARY`.
int mpxy_alloc(const struct mpxy_client *client,
               uint32_t domain,
               uint32_t kind,
               size_t len,
               uint32_t access,
               struct mpxy_region *region);

// Registers any range as ordinary memory. Keep it mapped until it is deregistered. In a direct
// domain it takes no remote rights and no receives.
int mpxy_register(const struct mpxy_client *client,
                  uint32_t domain,
                  void *addr,
                  size_t len,
                  uint32_t access,
                  struct mpxy_region *region);

// Turns private, writable memory into shared memory in place, and registers it. Deregistering
// turns it back. Read the limits in the manual first.
int mpxy_adopt(const struct mpxy_client *client,
               uint32_t domain,
               void *addr,
               size_t len,
               uint32_t access,
               struct mpxy_region *region);

// Registers memfds of your own as shared memory: `len` bytes of `count` pieces laid end to end.
// Peers call the first byte `addr`, and it lies as far into the first page as `addr` does.
int mpxy_register_pieces(const struct mpxy_client *client,
                         uint32_t domain,
                         const struct mpxy_piece *pieces,
                         size_t count,
                         void *addr,
                         size_t len,
                         uint32_t access,
                         struct mpxy_region *region);

// Once it succeeds, the memory is never touched again and its key fails; memory from `mpxy_alloc`
// is freed. `MPXY_EBUSY` while a posted request names the region.
int mpxy_deregister(const struct mpxy_client *client, uint32_t region);

// The same, whatever names the region. An unfinished request that does fails with
// `MPXY_STATUS_LOCAL_PROTECTION` and ends its connection; so does a receive, once a message claims
// it.
int mpxy_revoke(const struct mpxy_client *client, uint32_t region);

// Creates a shared receive queue. `queue` gets the receives that are flushed when it is destroyed.
int mpxy_srq_create(const struct mpxy_client *client,
                    uint32_t domain,
                    uint32_t depth,
                    uint32_t queue,
                    uint32_t *srq);

// `MPXY_EBUSY` while a queue pair uses it.
int mpxy_srq_destroy(const struct mpxy_client *client, uint32_t srq);

// Creates a queue pair. Post receives on it, then connect, accept or pair.
int mpxy_qp_create(const struct mpxy_client *client,
                   uint32_t domain,
                   const struct mpxy_qp_options *options,
                   uint32_t *qp);

// Ends its connection at once and destroys it. Its flushes are in their queues on return.
int mpxy_qp_destroy(const struct mpxy_client *client, uint32_t qp);

// The state of its connection, which may be ahead of the events that have been taken.
int mpxy_qp_query(const struct mpxy_client *client, uint32_t qp, struct mpxy_qp_state *state);

// Connects a new queue pair of a staged domain by number, with no listener. It returns at once.
// `MPXY_EVENT_ESTABLISHED` comes when the peer has named this one too.
int mpxy_qp_pair(const struct mpxy_client *client,
                 uint32_t qp,
                 const struct mpxy_qp_attributes *options);

// The same step by step: moves it to an `MPXY_STATE` value. A state may follow itself or the one
// before it. `MPXY_STATE_ERROR`, which flushes its work, may follow any; so may `MPXY_STATE_RESET`,
// which drops its work and its completions. `options` may be null.
int mpxy_qp_modify(const struct mpxy_client *client,
                   uint32_t qp,
                   uint32_t state,
                   const struct mpxy_qp_attributes *options);

// Creates a queue. Any number of queue pairs and listeners can report to it, and it never
// overflows.
int mpxy_queue_create(const struct mpxy_client *client, uint32_t *queue);

// `MPXY_EBUSY` while something reports to it. Its waiters get `MPXY_EINVAL`.
int mpxy_queue_destroy(const struct mpxy_client *client, uint32_t queue);

// Says where `MPXY_EVENT_PORT`, `MPXY_EVENT_DRAINING` and `MPXY_EVENT_CLOSING` go. At first, and
// with 0, nowhere.
int mpxy_queue_news(const struct mpxy_client *client, uint32_t queue);

// Appends an `MPXY_EVENT_USER`, which wakes the queue's waiters.
int mpxy_queue_notify(const struct mpxy_client *client, uint32_t queue, uint64_t id);

// Returns how many events the queue holds.
int mpxy_queue_len(const struct mpxy_client *client, uint32_t queue);

// Returns a descriptor for epoll, readable while the queue holds something or the daemon is gone.
// Do not read or close it. The first one starts a thread.
int mpxy_queue_fd(const struct mpxy_client *client, uint32_t queue);

// Has `callback` called once when a new event arrives, with no call by the program. `which` is an
// `MPXY_ARM` value. It runs on any thread, and must not call the library. A null `callback`
// disarms the queue, and an earlier one never runs after this returns. The first starts a thread.
int mpxy_queue_arm(const struct mpxy_client *client,
                   uint32_t queue,
                   uint32_t which,
                   void (*callback)(void *argument),
                   void *argument);

// Takes up to `max` events, waiting for the first. Returns how many: 0 if time ran out.
// `event_size` is `sizeof *events`. Once the daemon is gone come the flushes, the end of each
// connection, and then `MPXY_EGONE`.
int mpxy_poll(const struct mpxy_client *client,
              uint32_t queue,
              struct mpxy_event *events,
              size_t event_size,
              int max,
              int timeout_ms);

// Takes nothing. Waits until one of `count` queues holds `least` events, and returns its index.
int mpxy_wait_any(const struct mpxy_client *client,
                  const uint32_t *queues,
                  size_t count,
                  size_t least,
                  int timeout_ms);

// Posts `count` requests in order. One posted before the connection is established waits for it,
// and one posted after its end is flushed. `posted`, which may be null, gets how many were taken,
// also on failure. A bad range or key is reported by the completion.
int mpxy_post(const struct mpxy_client *client,
              const struct mpxy_work *work,
              size_t count,
              size_t *posted);

// Posts `count` receives likewise.
int mpxy_post_receive(const struct mpxy_client *client,
                      const struct mpxy_receive *receives,
                      size_t count,
                      size_t *posted);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* MPXY_H */
