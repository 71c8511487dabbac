/* Windows, the agent that serves them to the peer, and mappings of the peer's. */
#include "emulator.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define FIXED 0x10

struct window {
    struct window *next;
    off_t start;
    off_t end;
    char *memory;
    int rights;
    /* Once the peer has mapped it, a memfd is behind it. */
    int file;
};

struct question {
    off_t at;
    uint64_t len;
    uint64_t access;
};

static struct window *overlapping(struct endpoint *endpoint, off_t start, off_t end)
{
    struct window *window = endpoint->windows;

    while (window && (window->end <= start || end <= window->start))
        window = window->next;
    return window;
}

/* Moves a window into a memfd, in place. Only whole windows can be mapped. */
static int share(struct window *window, off_t at, size_t len, int *file)
{
    if (at != window->start || (off_t)len != window->end - at)
        return ENXIO;
    if (window->file < 0) {
        window->file = memfd_create("scif window", MFD_CLOEXEC);
        if (write(window->file, window->memory, len) != (ssize_t)len ||
            mmap(window->memory, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, window->file,
                 0) == MAP_FAILED)
            abort();
    }
    *file = window->file;
    return 0;
}

static void store(char *to, const char *from, size_t len)
{
    uint64_t word;

    if (len == sizeof word && (uintptr_t)to % sizeof word == 0) {
        memcpy(&word, from, sizeof word);
        atomic_store((_Atomic uint64_t *)to, word);
    } else {
        memcpy(to, from, len - 1);
        atomic_store((_Atomic char *)to + len - 1, from[len - 1]);
    }
}

int access_own(struct endpoint *endpoint, enum access access, off_t at, size_t len, void *bytes)
{
    int right = access == CHECK_READ || access == READ ? MAY_READ : MAY_WRITE;
    int error = at < 0 || len > (size_t)(INT64_MAX - at) ? ENXIO : 0;

    pthread_mutex_lock(&endpoint->windows_lock);
    for (size_t done = 0, step = 0; !error && done < len; done += step, at += (off_t)step) {
        struct window *window = overlapping(endpoint, at, at + 1);

        if (!window || !(window->rights & right)) {
            error = window ? EACCES : ENXIO;
            break;
        }
        char *memory = window->memory + (at - window->start);
        step = (size_t)(window->end - at) < len - done ? (size_t)(window->end - at) : len - done;
        if (access == READ)
            memcpy((char *)bytes + done, memory, step);
        else if (access == WRITE)
            store(memory, (char *)bytes + done, step);
        else if (access == SHARE)
            error = share(window, at, len, bytes);
    }
    pthread_mutex_unlock(&endpoint->windows_lock);
    return error;
}

void *serve_windows(void *argument)
{
    struct endpoint *endpoint = argument;
    int fd = endpoint->serve_fd;
    struct question asked;
    char bytes[PIECE];

    while (receive_all(fd, &asked, sizeof asked, NULL, 0)) {
        int file = -1;
        bool sharing = asked.access == SHARE;

        if (asked.access == WRITE && !receive_all(fd, bytes, asked.len, NULL, 0))
            break;
        int error = access_own(endpoint, (enum access)asked.access, asked.at, asked.len,
                               sharing ? (void *)&file : bytes);
        send_all(fd, &error, sizeof error, &file, sharing && !error);
        if (asked.access == READ && !error)
            send_all(fd, bytes, asked.len, NULL, 0);
    }
    return NULL;
}

int access_peer(struct endpoint *endpoint, enum access access, off_t at, size_t len, void *bytes)
{
    struct question question = {at, len, access};
    int fd = endpoint->ask_fd;
    int error = 0;

    pthread_mutex_lock(&endpoint->asking);
    bool answered = send_all(fd, &question, sizeof question, NULL, 0) &&
                    (access != WRITE || send_all(fd, bytes, len, NULL, 0)) &&
                    receive_all(fd, &error, sizeof error, bytes, access == SHARE) &&
                    (access != READ || error || receive_all(fd, bytes, len, NULL, 0));
    pthread_mutex_unlock(&endpoint->asking);
    return answered ? error : ECONNRESET;
}

off_t scif_register(int epd, void *memory, size_t len, off_t at, int rights, int flags)
{
    struct endpoint *endpoint = connected_endpoint(epd);

    if (!endpoint)
        return -1;
    if (!len || ((uintptr_t)memory | len) % PAGE || (flags & FIXED && (at < 0 || at % PAGE)))
        return fail(EINVAL);
    struct window *window = malloc(sizeof *window);
    if (!window)
        return fail(ENOMEM);

    pthread_mutex_lock(&endpoint->windows_lock);
    if (!(flags & FIXED)) {
        at = endpoint->next_window;
        endpoint->next_window += (off_t)len;
    }
    if (overlapping(endpoint, at, at + (off_t)len)) {
        free(window);
        at = fail(EADDRINUSE);
    } else {
        *window = (struct window){endpoint->windows, at, at + (off_t)len, memory, rights, -1};
        endpoint->windows = window;
    }
    pthread_mutex_unlock(&endpoint->windows_lock);
    return at;
}

static bool remove_windows(struct endpoint *endpoint, off_t start, off_t end)
{
    bool found = false;

    pthread_mutex_lock(&endpoint->windows_lock);
    for (struct window **link = &endpoint->windows, *window; (window = *link);) {
        if (window->start < start || end < window->end) {
            link = &window->next;
            continue;
        }
        *link = window->next;
        if (window->file >= 0)
            close(window->file);
        free(window);
        found = true;
    }
    pthread_mutex_unlock(&endpoint->windows_lock);
    return found;
}

void free_windows(struct endpoint *endpoint)
{
    remove_windows(endpoint, 0, INT64_MAX);
}

int scif_unregister(int epd, off_t at, size_t len)
{
    struct endpoint *endpoint = connected_endpoint(epd);

    if (!endpoint)
        return -1;
    return remove_windows(endpoint, at, at + (off_t)len) ? 0 : fail(ENXIO);
}

void *scif_mmap(void *hint, size_t len, int rights, int flags, int epd, off_t at)
{
    struct endpoint *endpoint = connected_endpoint(epd);
    int file = -1;

    (void)hint;
    if (!endpoint)
        return MAP_FAILED;
    errno = flags ? EINVAL : access_peer(endpoint, SHARE, at, len, &file);
    if (errno)
        return MAP_FAILED;
    void *memory = mmap(NULL, len, rights, MAP_SHARED, file, 0);
    close(file);
    return memory;
}

int scif_munmap(void *memory, size_t len)
{
    return munmap(memory, len);
}
