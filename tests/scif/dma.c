/* Transfers and fences. A thread for each endpoint plays the DMA engine, as unkindly as it may. */
#include "emulator.h"

#include <stdlib.h>
#include <unistd.h>

#define CACHE_LINE 64
#define USE_CPU 1
#define SYNC 4
#define ORDERED 8
#define SIGNAL_OWN_TRANSFERS 0x11
/* How many of the oldest jobs the engine chooses among. */
#define REACH 16

enum kind { FETCH, PLACE, SIGNAL };

struct job {
    struct job *next;
    enum kind kind;
    off_t own;
    off_t peer;
    /* What is left: the first `body` bytes, moved from the back, and after them the tail. */
    size_t body;
    size_t tail_at;
    size_t tail;
    uint64_t value;
};

/* Moves one piece, and says whether the job is done. As with DMA, a late failure goes unseen. */
static bool step(struct endpoint *endpoint, struct job *job)
{
    char bytes[PIECE];
    size_t len = job->body < PIECE ? job->body : PIECE;
    off_t at = (off_t)(job->body -= len);

    if (job->kind == SIGNAL) {
        access_own(endpoint, WRITE, job->own, sizeof job->value, &job->value);
        return true;
    }
    if (!len) {
        at = (off_t)job->tail_at;
        len = job->tail;
        job->tail = 0;
    }
    if (job->kind == FETCH && !access_peer(endpoint, READ, job->peer + at, len, bytes))
        access_own(endpoint, WRITE, job->own + at, len, bytes);
    if (job->kind == PLACE && !access_own(endpoint, READ, job->own + at, len, bytes))
        access_peer(endpoint, WRITE, job->peer + at, len, bytes);
    return !job->body && !job->tail;
}

/* Any transfer may go next. A signal goes once nothing older is left. */
static struct job **choose(struct endpoint *endpoint, unsigned *seed)
{
    struct job **link = &endpoint->jobs, **chosen = link;
    int seen = 0;

    if ((*link)->kind == SIGNAL)
        return link;
    for (; *link && seen < REACH; link = &(*link)->next)
        if ((*link)->kind != SIGNAL && rand_r(seed) % ++seen == 0)
            chosen = link;
    return chosen;
}

static void *run_engine(void *argument)
{
    struct endpoint *endpoint = argument;
    unsigned seed = (unsigned)endpoint->id.port;

    pthread_mutex_lock(&endpoint->jobs_lock);
    while (!endpoint->closing) {
        if (!endpoint->jobs) {
            pthread_cond_wait(&endpoint->jobs_changed, &endpoint->jobs_lock);
            /* Lets more jobs gather, so that there is something to reorder. */
            pthread_mutex_unlock(&endpoint->jobs_lock);
            usleep(100);
            pthread_mutex_lock(&endpoint->jobs_lock);
            continue;
        }
        /* Others only append, so the link stays valid. */
        struct job **link = choose(endpoint, &seed), *job = *link;
        pthread_mutex_unlock(&endpoint->jobs_lock);
        bool done = step(endpoint, job);
        pthread_mutex_lock(&endpoint->jobs_lock);
        if (done) {
            *link = job->next;
            free(job);
        }
    }
    pthread_mutex_unlock(&endpoint->jobs_lock);
    return NULL;
}

void stop_engine(struct endpoint *endpoint)
{
    pthread_mutex_lock(&endpoint->jobs_lock);
    endpoint->closing = true;
    pthread_cond_signal(&endpoint->jobs_changed);
    pthread_mutex_unlock(&endpoint->jobs_lock);
    if (endpoint->engine_runs)
        pthread_join(endpoint->engine, NULL);
    for (struct job *job; (job = endpoint->jobs); free(job))
        endpoint->jobs = job->next;
}

static int submit(struct endpoint *endpoint, struct job job)
{
    struct job *copy = malloc(sizeof *copy), **link = &endpoint->jobs;

    if (!copy)
        return fail(ENOMEM);
    *copy = job;
    pthread_mutex_lock(&endpoint->jobs_lock);
    if (!endpoint->engine_runs && pthread_create(&endpoint->engine, NULL, run_engine, endpoint))
        abort();
    endpoint->engine_runs = true;
    while (*link)
        link = &(*link)->next;
    *link = copy;
    pthread_cond_signal(&endpoint->jobs_changed);
    pthread_mutex_unlock(&endpoint->jobs_lock);
    return 0;
}

static int transfer(int epd, enum kind kind, off_t own, size_t len, off_t peer, int flags)
{
    struct endpoint *endpoint = connected_endpoint(epd);
    struct job job = {.kind = kind, .own = own, .peer = peer, .body = len};

    if (!endpoint)
        return -1;
    int error = access_own(endpoint, kind == FETCH ? CHECK_WRITE : CHECK_READ, own, len, NULL);
    if (!error)
        error = access_peer(endpoint, kind == FETCH ? CHECK_READ : CHECK_WRITE, peer, len, NULL);
    if (error || !len)
        return fail(error ? error : EINVAL);
    if (flags & ORDERED) {
        size_t line = ((size_t)(kind == FETCH ? own : peer) + len - 1) % CACHE_LINE + 1;

        job.tail = line < len ? line : len;
        job.body = job.tail_at = len - job.tail;
    }
    if (!(flags & (USE_CPU | SYNC)))
        return submit(endpoint, job);
    while (!step(endpoint, &job))
        continue;
    return 0;
}

int scif_readfrom(int epd, off_t own, size_t len, off_t peer, int flags)
{
    return transfer(epd, FETCH, own, len, peer, flags);
}

int scif_writeto(int epd, off_t own, size_t len, off_t peer, int flags)
{
    return transfer(epd, PLACE, own, len, peer, flags);
}

int scif_fence_signal(int epd, off_t own, uint64_t value, off_t peer, uint64_t peer_value, int flags)
{
    struct endpoint *endpoint = connected_endpoint(epd);

    (void)peer;
    (void)peer_value;
    if (!endpoint)
        return -1;
    if (flags != SIGNAL_OWN_TRANSFERS || own % 4)
        return fail(EINVAL);
    int error = access_own(endpoint, CHECK_WRITE, own, sizeof value, NULL);
    return error ? fail(error)
                 : submit(endpoint, (struct job){.kind = SIGNAL, .own = own, .value = value});
}
