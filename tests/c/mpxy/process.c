/* The processes that users really have: closed standard streams, a file size limit, a signal timer.
 * process SOCKET */
#include "pair.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>

static const char *socket_path;

static void writes_to(const struct mpxy_region *target, struct side *a, struct side *b)
{
    struct mpxy_work work = MPXY_NEW(mpxy_work, .op = MPXY_OP_WRITE, .inline_data = "!", .inline_len = 1,
                                     .remote_addr = (uintptr_t)target->addr + target->len - 1,
                                     .remote_key = target->key);
    make_qp(a, 0);
    make_qp(b, 0);
    join(a, b);
    work.qp = a->qp;
    OK(mpxy_post(a->client, &work, 1, NULL));
    GIVES(await(a, MPXY_EVENT_COMPLETION).status, MPXY_STATUS_SUCCESS);
    GIVES(((char *)target->addr)[target->len - 1], '!');
}

static void closed_streams_stay_closed(void)
{
    struct mpxy_region shared = MPXY_NEW(mpxy_region), adopted = MPXY_NEW(mpxy_region);
    for (int fd = 0; fd <= 2; fd++)
        OK(close(fd));
    struct side a = open_side(socket_path, MPXY_STAGED), b = open_side(socket_path, MPXY_STAGED);
    OK(mpxy_alloc(b.client, b.domain, MPXY_SHARED, 4096, EVERY_RIGHT, &shared));
    OK(mpxy_adopt(b.client, b.domain, malloc(100), 100, EVERY_RIGHT, &adopted));
    HOLDS(mpxy_queue_fd(a.client, a.queue) > 2);
    for (int fd = 0; fd <= 2; fd++)
        GIVES(write(fd, "a line for nobody\n", 18), -1);
    for (int fd = 0; fd <= 2; fd++)
        GIVES(fcntl(fd, F_GETFD), -1);
    writes_to(&shared, &a, &b);
}

static void memory_fits_the_file_size_limit_or_is_refused(void)
{
    struct mpxy_region region = MPXY_NEW(mpxy_region);
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){100000, 100000}));
    struct side a = open_side(socket_path, MPXY_STAGED), b = open_side(socket_path, MPXY_STAGED);
    GIVES(mpxy_alloc(b.client, b.domain, MPXY_SHARED, 64 << 20, 0, &region), MPXY_ERESOURCES);
    HOLDS(strstr(mpxy_last_error(), "ulimit -f"));
    GIVES(mpxy_adopt(b.client, b.domain, malloc(100), 100, 0, &region), MPXY_ERESOURCES);
    HOLDS(strstr(mpxy_last_error(), "ulimit -f"));
    OK(mpxy_alloc(b.client, b.domain, MPXY_SHARED, 1000001, EVERY_RIGHT, &region));
    writes_to(&region, &a, &b);
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0}));
    GIVES(mpxy_alloc(b.client, b.domain, MPXY_SHARED, 1, 0, &region), MPXY_ERESOURCES);
}

static void ignore(int signal) { (void)signal; }

static long milliseconds(void)
{
    struct timespec now;
    OK(clock_gettime(CLOCK_MONOTONIC, &now));
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* That it ends at all is for the suite's own deadline to see. */
#define LASTS(call, wanted)                                                                        \
    do {                                                                                           \
        long start = milliseconds();                                                               \
        GIVES(call, wanted);                                                                       \
        HOLDS(milliseconds() - start >= 99);                                                       \
    } while (0)

static void waits_keep_their_deadlines_under_signals(void)
{
    struct mpxy_event event;
    struct side a = open_side(socket_path, MPXY_STAGED), b = open_side(socket_path, MPXY_STAGED);
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL));
    make_qp(&a, 0);
    request(&a, &b);
    /* First on the doorbell, and then behind the library's own thread. */
    for (int round = 0; round < 2; round++) {
        LASTS(mpxy_poll(a.client, a.queue, &event, sizeof event, 1, 100), 0);
        LASTS(mpxy_wait_any(a.client, &a.queue, 1, 1, 100), MPXY_ETIMEDOUT);
        LASTS(mpxy_wait_connected(a.client, a.qp, 100, NULL), MPXY_ETIMEDOUT);
        LASTS(mpxy_wait_disconnected(a.client, a.qp, 100), MPXY_ETIMEDOUT);
        HOLDS(mpxy_queue_fd(a.client, a.queue) >= 0);
    }
}

static int in_child(void (*test)(void))
{
    int status;
    if (fork() == 0) {
        test();
        _exit(0);
    }
    HOLDS(wait(&status) > 0);
    return status;
}

int main(int argc, char **argv)
{
    GIVES(argc, 2);
    socket_path = argv[1];
    OK(in_child(closed_streams_stay_closed));
    OK(in_child(memory_fits_the_file_size_limit_or_is_refused));
    OK(in_child(waits_keep_their_deadlines_under_signals));
    puts("all passed");
    return 0;
}
