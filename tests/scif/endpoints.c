/* Ports, connections and byte streams. An endpoint is a Unix socket with an abstract name. */
#include "emulator.h"

#include <fcntl.h>
#include <poll.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define MAX_ENDPOINTS 65536
#define FIRST_PORT 1088
#define BLOCK 1

static struct endpoint *_Atomic endpoints[MAX_ENDPOINTS];

union descriptors {
    struct cmsghdr header;
    char room[CMSG_SPACE(2 * sizeof(int))];
};

int fail(int error)
{
    errno = error;
    return -1;
}

bool send_all(int fd, const void *bytes, size_t len, const int *fds, size_t fd_count)
{
    for (size_t done = 0; done < len;) {
        union descriptors control = {0};
        struct iovec piece = {(char *)bytes + done, len - done};
        struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};

        if (fd_count && !done) {
            message.msg_control = &control;
            message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
            control.header.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
            control.header.cmsg_level = SOL_SOCKET;
            control.header.cmsg_type = SCM_RIGHTS;
            memcpy(CMSG_DATA(&control.header), fds, fd_count * sizeof(int));
        }
        ssize_t sent = sendmsg(fd, &message, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            return !fail(ECONNRESET);
        done += sent > 0 ? (size_t)sent : 0;
    }
    return true;
}

bool receive_all(int fd, void *bytes, size_t len, int *fds, size_t fd_count)
{
    for (size_t done = 0; done < len;) {
        union descriptors control = {0};
        struct iovec piece = {(char *)bytes + done, len - done};
        struct msghdr message = {.msg_iov = &piece,
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof control};
        ssize_t got = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);

        if (got == 0 || (got < 0 && errno != EINTR))
            return !fail(ECONNRESET);
        if (got > 0 && fd_count && CMSG_FIRSTHDR(&message))
            memcpy(fds, CMSG_DATA(&control.header), fd_count * sizeof(int));
        done += got > 0 ? (size_t)got : 0;
    }
    return true;
}

static struct endpoint *find(int epd)
{
    struct endpoint *endpoint = epd >= 0 && epd < MAX_ENDPOINTS ? endpoints[epd] : NULL;

    if (!endpoint)
        errno = EBADF;
    return endpoint;
}

struct endpoint *connected_endpoint(int epd)
{
    struct endpoint *endpoint = find(epd);

    if (endpoint && endpoint->state != CONNECTED) {
        errno = ENOTCONN;
        return NULL;
    }
    return endpoint;
}

static uint16_t own_node(void)
{
    const char *node = getenv("SCIF_EMULATOR_NODE");

    return node ? (uint16_t)atoi(node) : 0;
}

static socklen_t name(struct port_id id, struct sockaddr_un *address)
{
    const char *net = getenv("SCIF_EMULATOR_NET");

    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int len = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "scif/%.80s/%u/%u",
                       net ? net : "", id.node, id.port);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)len);
}

static struct endpoint *adopt(int fd, struct port_id id)
{
    if (fd < 0)
        return NULL;
    struct endpoint *endpoint = fd < MAX_ENDPOINTS ? malloc(sizeof *endpoint) : NULL;
    if (!endpoint) {
        close(fd);
        errno = ENOMEM;
        return NULL;
    }
    *endpoint = (struct endpoint){.fd = fd,
                                  .id = id,
                                  .sending = PTHREAD_MUTEX_INITIALIZER,
                                  .ask_fd = -1,
                                  .serve_fd = -1,
                                  .asking = PTHREAD_MUTEX_INITIALIZER,
                                  .windows_lock = PTHREAD_MUTEX_INITIALIZER,
                                  .next_window = (off_t)1 << 62,
                                  .jobs_lock = PTHREAD_MUTEX_INITIALIZER,
                                  .jobs_changed = PTHREAD_COND_INITIALIZER};
    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){PAGE}, sizeof(int));
    endpoints[fd] = endpoint;
    return endpoint;
}

static void establish(struct endpoint *endpoint)
{
    if (pthread_create(&endpoint->agent, NULL, serve_windows, endpoint))
        abort();
    endpoint->state = CONNECTED;
}

static bool is_readable(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) > 0;
}

int scif_get_nodeIDs(uint16_t *nodes, int len, uint16_t *self)
{
    const int count = 4;

    for (int node = 0; node < len && node < count; node++)
        nodes[node] = (uint16_t)node;
    *self = own_node();
    return count;
}

int scif_open(void)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

    return adopt(fd, (struct port_id){own_node(), 0}) ? fd : -1;
}

int scif_close(int epd)
{
    struct endpoint *endpoint = find(epd);

    if (!endpoint)
        return -1;
    endpoints[epd] = NULL;
    if (endpoint->state == CONNECTED) {
        shutdown(endpoint->ask_fd, SHUT_RDWR);
        shutdown(endpoint->serve_fd, SHUT_RDWR);
        stop_engine(endpoint);
        pthread_join(endpoint->agent, NULL);
    }
    close(endpoint->ask_fd);
    close(endpoint->serve_fd);
    free_windows(endpoint);
    free(endpoint);
    return close(epd);
}

int scif_bind(int epd, uint16_t wanted)
{
    struct endpoint *endpoint = find(epd);
    struct sockaddr_un address;

    if (!endpoint)
        return -1;
    for (int port = wanted ? wanted : FIRST_PORT; port <= (wanted ? wanted : UINT16_MAX); port++) {
        struct port_id id = {endpoint->id.node, (uint16_t)port};
        socklen_t len = name(id, &address);

        if (bind(epd, (struct sockaddr *)&address, len) == 0) {
            endpoint->id = id;
            return port;
        }
    }
    return fail(wanted ? EINVAL : ENOSPC);
}

int scif_listen(int epd, int backlog)
{
    struct endpoint *endpoint = find(epd);

    if (!endpoint || listen(epd, backlog))
        return -1;
    endpoint->state = LISTENING;
    return 0;
}

/* Tells the listener who calls, and hands it its ends of the agents' channels. */
static int start_connecting(struct endpoint *endpoint, struct port_id to)
{
    struct sockaddr_un address;
    socklen_t len = name(to, &address);
    int ours[2], theirs[2];

    if (!endpoint->id.port && scif_bind(endpoint->fd, 0) < 0)
        return -1;
    if (connect(endpoint->fd, (struct sockaddr *)&address, len))
        return fail(ECONNREFUSED);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ours) ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, theirs))
        abort();
    int handed[2] = {theirs[0], ours[1]};
    send_all(endpoint->fd, &endpoint->id, sizeof endpoint->id, handed, 2);
    close(handed[0]);
    close(handed[1]);
    endpoint->ask_fd = ours[0];
    endpoint->serve_fd = theirs[1];
    endpoint->state = CONNECTING;
    return 0;
}

int scif_connect(int epd, struct port_id *to)
{
    struct endpoint *endpoint = find(epd);
    char accepted;

    if (!endpoint || (endpoint->state == UNCONNECTED && start_connecting(endpoint, *to)))
        return -1;
    if (endpoint->state != CONNECTING)
        return fail(endpoint->state == CONNECTED ? EISCONN : EOPNOTSUPP);
    if (fcntl(epd, F_GETFL) & O_NONBLOCK && !is_readable(epd))
        return fail(EINPROGRESS);
    if (!receive_all(epd, &accepted, 1, NULL, 0))
        return fail(ECONNREFUSED);
    establish(endpoint);
    return endpoint->id.port;
}

int scif_accept(int epd, struct port_id *peer, int *accepted, int flags)
{
    struct endpoint *listener = find(epd);

    while (listener) {
        int handed[2] = {-1, -1};

        if (!(flags & BLOCK) && !is_readable(epd))
            return fail(EAGAIN);
        struct endpoint *endpoint = adopt(accept4(epd, NULL, NULL, SOCK_CLOEXEC), listener->id);
        if (!endpoint)
            return -1;
        bool alive = receive_all(endpoint->fd, peer, sizeof *peer, handed, 2);
        endpoint->ask_fd = handed[0];
        endpoint->serve_fd = handed[1];
        if (alive && send_all(endpoint->fd, "", 1, NULL, 0)) {
            establish(endpoint);
            *accepted = endpoint->fd;
            return 0;
        }
        scif_close(endpoint->fd);
    }
    return -1;
}

/* A call that does not block reports an empty or a full stream as 0 bytes. */
static int moved(ssize_t result)
{
    if (result > 0)
        return (int)result;
    return result < 0 && errno == EAGAIN ? 0 : fail(ECONNRESET);
}

int scif_send(int epd, void *bytes, int len, int flags)
{
    struct endpoint *endpoint = connected_endpoint(epd);
    int result;

    if (!endpoint)
        return -1;
    pthread_mutex_lock(&endpoint->sending);
    if (flags & BLOCK)
        result = send_all(epd, bytes, (size_t)len, NULL, 0) ? len : -1;
    else
        result = moved(send(epd, bytes, (size_t)len, MSG_DONTWAIT | MSG_NOSIGNAL));
    pthread_mutex_unlock(&endpoint->sending);
    return result;
}

int scif_recv(int epd, void *bytes, int len, int flags)
{
    if (!connected_endpoint(epd))
        return -1;
    if (flags & BLOCK)
        return receive_all(epd, bytes, (size_t)len, NULL, 0) ? len : -1;
    return moved(recv(epd, bytes, (size_t)len, MSG_DONTWAIT));
}
