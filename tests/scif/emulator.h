/*
 * A stand-in for libscif and its driver, for testing the daemon's SCIF link without a card.
 *
 *   cc -shared -fPIC -pthread -Wl,-soname,libscif.so.0 -o libscif.so.0 endpoints.c windows.c dma.c
 *
 * Processes with the same SCIF_EMULATOR_NET form a network. SCIF_EMULATOR_NODE is the node of
 * the endpoints that a process opens next; 0, the host, by default.
 *
 * It takes the liberties that the real thing may: streams hold little, a connection completes
 * only when it is accepted, and transfers finish late, in any order and from back to front.
 */
#ifndef SCIF_EMULATOR_H
#define SCIF_EMULATOR_H

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define PAGE 4096
#define MAY_READ 1
#define MAY_WRITE 2
/* The most that crosses in one step. */
#define PIECE 32768

enum state { UNCONNECTED, LISTENING, CONNECTING, CONNECTED };

struct port_id {
    uint16_t node;
    uint16_t port;
};

struct endpoint {
    int fd;
    enum state state;
    struct port_id id;
    pthread_mutex_t sending;

    /* An agent thread in each process serves the other's accesses to its windows. */
    int ask_fd;
    int serve_fd;
    pthread_mutex_t asking;
    pthread_t agent;
    pthread_mutex_t windows_lock;
    struct window *windows;
    off_t next_window;

    pthread_mutex_t jobs_lock;
    pthread_cond_t jobs_changed;
    struct job *jobs;
    pthread_t engine;
    bool engine_runs;
    bool closing;
};

enum access { CHECK_READ, CHECK_WRITE, READ, WRITE, SHARE };

#pragma GCC visibility push(hidden)

/* endpoints.c. These set errno when they fail. */
int fail(int error);
struct endpoint *connected_endpoint(int epd);
bool send_all(int fd, const void *bytes, size_t len, const int *fds, size_t fd_count);
bool receive_all(int fd, void *bytes, size_t len, int *fds, size_t fd_count);

/* windows.c. An access returns 0 or an error number. */
void *serve_windows(void *endpoint);
int access_own(struct endpoint *endpoint, enum access access, off_t at, size_t len, void *bytes);
int access_peer(struct endpoint *endpoint, enum access access, off_t at, size_t len, void *bytes);
void free_windows(struct endpoint *endpoint);

/* dma.c */
void stop_engine(struct endpoint *endpoint);

#pragma GCC visibility pop

#endif
