/*
 * A client made from docs/protocol.md alone, with no library or header of ours. It attaches to two
 * daemons, connects one to the other and writes. For little-endian machines.
 *
 *   protocol SOCKET SOCKET
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define NEED(condition) ((condition) ? (void)0 : give_up(__LINE__, #condition))
#define PUT(body, type, value) put(body, &(type){value}, sizeof(type))

enum { SIZE = 1 << 20, SERVICE = 7200, ADDRESS = 0x70000000 };
enum { SUBMISSIONS, NOTICES, STAGING = 4 };
enum { DAEMON_ASLEEP = 1024, WAITER_ASLEEP = 1152 };
enum { COMPLETION = 1, REPLY, EVENT };
enum { DONE = 1, OPENED, HANDLE, REGION };
enum { REQUESTED = 1, ESTABLISHED };

struct link {
    int op, ev, tx;
    char *area, *memory;
    struct {
        uint64_t offset, length;
    } parts[5];
    unsigned char listen[22];
    uint32_t region, key, qp;
};

struct body {
    uint32_t length;
    unsigned char bytes[4096];
};

struct notice {
    uint16_t words;
    uint8_t type, flags;
    uint32_t argument;
    union {
        uint64_t word[512];
        uint32_t u32[1024];
        unsigned char bytes[4096];
    };
};

static void give_up(int line, const char *condition)
{
    fprintf(stderr, "line %d: %s\n", line, condition);
    exit(1);
}

static void put(struct body *body, const void *bytes, size_t length)
{
    memcpy(body->bytes + body->length, bytes, length);
    body->length += length;
}

static _Atomic uint64_t *word_at(const struct link *link, size_t offset)
{
    return (_Atomic uint64_t *)(link->area + offset);
}

static uint64_t *slot(const struct link *link, int ring, uint64_t index)
{
    return (uint64_t *)(link->area + link->parts[ring].offset) + index % (link->parts[ring].length / 8);
}

static void store_index(const struct link *link, size_t offset, uint64_t value)
{
    atomic_store_explicit(word_at(link, offset), value, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_exchange(word_at(link, DAEMON_ASLEEP), 0))
        send(link->tx, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static struct notice await(const struct link *link, int type, int flags)
{
    struct notice notice;
    uint64_t head = *word_at(link, 384);
    while (*word_at(link, 256) == head) {
        char scratch[64];
        atomic_store(word_at(link, WAITER_ASLEEP), 1);
        atomic_thread_fence(memory_order_seq_cst);
        if (*word_at(link, 256) == head)
            NEED(read(link->ev, scratch, sizeof scratch) > 0);
        atomic_exchange(word_at(link, WAITER_ASLEEP), 0);
    }
    memcpy(&notice, slot(link, NOTICES, head), 8);
    NEED(notice.words <= 513);
    for (int i = 1; i < notice.words; i++)
        notice.word[i - 1] = *slot(link, NOTICES, head + i);
    store_index(link, 384, head + notice.words);
    NEED(notice.type == type && notice.flags == flags);
    return notice;
}

/* Sends the request, with `fd` unless that is -1, and empties `body`. */
static struct notice ask(const struct link *link, int op, struct body *body, int fd, int reply)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct iovec parts[] = {{(unsigned char[]){5, op, 1, 0}, 4}, {body, 4 + body->length}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    if (fd >= 0) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        rights->cmsg_len = CMSG_LEN(sizeof fd);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    }
    NEED(sendmsg(link->op, &message, 0) == 8 + body->length);
    body->length = 0;
    return await(link, REPLY, reply);
}

static struct link attach(const char *path)
{
    struct link link = {.op = socket(AF_UNIX, SOCK_STREAM, 0)};
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    NEED(connect(link.op, (struct sockaddr *)&address, sizeof address) == 0);
    char hello[64] = "MPXY\1\0\1";
    strcpy(hello + 16, "protocol test");
    NEED(write(link.op, hello, sizeof hello) == sizeof hello);

    int fds[3];
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fds)];
    struct body welcome;
    char start[8];
    struct iovec parts[] = {{start, 8}, {&welcome.length, 4}};
    struct msghdr message = {
        .msg_iov = parts, .msg_iovlen = 2, .msg_control = control, .msg_controllen = sizeof control};
    NEED(recvmsg(link.op, &message, MSG_WAITALL) == 12 && memcmp(start, "MPXY\1\0\0\0", 8) == 0);
    NEED(CMSG_FIRSTHDR(&message) && welcome.length <= sizeof welcome.bytes);
    memcpy(fds, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof fds);
    NEED(recv(link.op, welcome.bytes, welcome.length, MSG_WAITALL) == welcome.length);
    memcpy(link.parts, welcome.bytes, sizeof link.parts);
    link.area = mmap(NULL, link.parts[STAGING].offset, PROT_READ | PROT_WRITE, MAP_SHARED, fds[0], 0);
    NEED(link.area != MAP_FAILED);
    link.ev = fds[1];
    link.tx = fds[2];
    return link;
}

/* Attaches, opens, and makes a direct domain with one shared region and one queue pair. */
static struct link set_up(const char *path)
{
    struct link link = attach(path);
    struct body body = {0};
    put(&body, "\0\0\0\x0b\0\x14\x07\x0c\x07\0\xff\0\0\0\0\0", 16);
    memcpy(link.listen, ask(&link, 64, &body, -1, OPENED).bytes + 2 + 6 * 4, sizeof link.listen);

    PUT(&body, uint8_t, 1);
    uint32_t domain = ask(&link, 66, &body, -1, HANDLE).u32[0];

    int fd = memfd_create("region", MFD_ALLOW_SEALING);
    NEED(ftruncate(fd, SIZE) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    link.memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    put(&body, (uint32_t[]){domain, 1 + 2}, 8);
    put(&body, (uint64_t[]){ADDRESS, SIZE, 0}, 24);
    PUT(&body, uint32_t, 1);
    put(&body, (uint64_t[]){0, SIZE}, 16);
    struct notice region = ask(&link, 69, &body, fd, REGION);
    link.region = region.u32[0];
    link.key = region.u32[1];

    put(&body, (uint32_t[]){domain, 64, 16, 0}, 16);
    link.qp = ask(&link, 73, &body, -1, HANDLE).u32[0];
    return link;
}

static void join(const struct link *from, const struct link *to)
{
    struct body body = {0};
    put(&body, (uint32_t[]){0, 8}, 8);
    PUT(&body, uint16_t, SERVICE);
    PUT(&body, uint8_t, 0);
    ask(to, 75, &body, -1, HANDLE);

    PUT(&body, uint32_t, from->qp);
    PUT(&body, uint16_t, SERVICE);
    PUT(&body, uint8_t, 0);
    PUT(&body, uint64_t, UINT64_MAX);
    PUT(&body, uint8_t, 0);
    put(&body, to->listen, sizeof to->listen);
    PUT(&body, uint16_t, 0);
    ask(from, 77, &body, -1, DONE);

    put(&body, (uint32_t[]){await(to, EVENT, REQUESTED).u32[1], to->qp}, 8);
    PUT(&body, uint16_t, 0);
    ask(to, 78, &body, -1, DONE);
    await(from, EVENT, ESTABLISHED);
    await(to, EVENT, ESTABLISHED);
}

/* A signaled write with two words of data. One is outstanding at a time, so the ring has room. */
static void write_to(const struct link *from, const struct link *to, uint64_t offset, uint64_t flags,
                     uint64_t first, uint64_t second, uint32_t length)
{
    uint64_t tail = *word_at(from, 0), id = tail + 1;
    uint64_t header = 6 | 2 << 16 | (1 | flags) << 24 | (uint64_t)from->qp << 32;
    uint64_t record[] = {header, id, ADDRESS + offset, to->key, first, second};
    for (int i = 0; i < 6; i++)
        *slot(from, SUBMISSIONS, tail + i) = record[i];
    store_index(from, 0, tail + 6);
    struct notice done = await(from, COMPLETION, 1);
    NEED(done.argument == from->qp && done.word[0] == id && done.word[2] == length);
}

int main(int argc, char **argv)
{
    NEED(argc == 3);
    struct link from = set_up(argv[1]), to = set_up(argv[2]);
    join(&from, &to);
    for (int i = 0; i < SIZE; i++)
        from.memory[i] = (char)(i % 251);
    write_to(&from, &to, 0, 0, from.region | (uint64_t)SIZE << 32, 0, SIZE);
    NEED(memcmp(from.memory, to.memory, SIZE) == 0);
    write_to(&from, &to, 100, 8, 2, 0x6968, 2);
    NEED(memcmp(to.memory + 100, "hi", 2) == 0);
    puts("written");
    return 0;
}
