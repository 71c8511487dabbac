/* An MPI job that checks every byte it moves. Usage: job LARGEST_MESSAGE [forever] */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, ranks;

static void check(int condition, const char *what, size_t len)
{
    if (!condition) {
        fprintf(stderr, "rank %d: wrong data in %s of %zu bytes\n", rank, what, len);
        MPI_Abort(MPI_COMM_WORLD, 3);
    }
}

static unsigned char *fill(unsigned char *bytes, size_t len, unsigned seed)
{
    for (size_t i = 0; i < len; i++)
        bytes[i] = (i + len) * 131 + (i >> 12) + seed;
    return bytes;
}

static int holds(const unsigned char *bytes, size_t len, unsigned seed)
{
    unsigned char *wanted = fill(malloc(len + 1), len, seed);
    int same = !memcmp(bytes, wanted, len);
    free(wanted);
    return same;
}

/* A barrier that leaves the cores to those who work. */
static void rest(void)
{
    MPI_Request request;
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    for (int done = 0; !MPI_Test(&request, &done, MPI_STATUS_IGNORE) && !done;)
        usleep(20000);
}

/* Fresh buffers each time, so that registration caches meet memory that comes and goes. */
static void exchange(size_t len, unsigned round)
{
    int peer = (rank + ranks / 2) % ranks;
    unsigned char *out = fill(malloc(len + 1), len, rank + round), *in = calloc(len + 1, 1);
    MPI_Sendrecv(out, len, MPI_BYTE, peer, 0, in, len, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    check(holds(in, len, peer + round), "an exchange", len);
    free(out);
    free(in);
}

static void all_to_all(size_t len)
{
    unsigned char *out = malloc(len * ranks), *in = malloc(len * ranks);
    for (int to = 0; to < ranks; to++)
        fill(out + to * len, len, rank * ranks + to);
    MPI_Alltoall(out, len, MPI_BYTE, in, len, MPI_BYTE, MPI_COMM_WORLD);
    for (int from = 0; from < ranks; from++)
        check(holds(in + from * len, len, from * ranks + rank), "an all-to-all", len);
    free(out);
    free(in);
}

/* Everybody sends to rank 0 before it has posted a receive. */
static void unexpected(size_t len)
{
    enum { EACH = 8 };
    unsigned char *bytes = malloc(len * EACH);
    MPI_Request requests[EACH];
    for (int i = 0; rank && i < EACH; i++)
        MPI_Isend(fill(bytes + i * len, len, rank + i), len, MPI_BYTE, 0, i, MPI_COMM_WORLD, &requests[i]);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int from = 1; !rank && from < ranks; from++) {
        for (int i = EACH - 1; i >= 0; i--) {
            MPI_Recv(bytes, len, MPI_BYTE, from, i, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            check(holds(bytes, len, from + i), "an unexpected send", len);
        }
    }
    for (int i = 0; rank && i < EACH; i++)
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    free(bytes);
}

static void one_sided(size_t len)
{
    int peer = (rank + ranks / 2) % ranks;
    unsigned char *window = calloc(len, 1), *bytes = fill(malloc(len), len, rank);
    MPI_Win handle;
    MPI_Win_create(window, len, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &handle);
    MPI_Win_fence(0, handle);
    MPI_Put(bytes, len, MPI_BYTE, peer, 0, len, MPI_BYTE, handle);
    MPI_Win_fence(0, handle);
    check(holds(window, len, peer), "a put", len);
    memset(bytes, 0, len);
    MPI_Get(bytes, len, MPI_BYTE, peer, 0, len, MPI_BYTE, handle);
    MPI_Win_fence(0, handle);
    check(holds(bytes, len, rank), "a get", len);
    MPI_Win_free(&handle);
    free(window);
    free(bytes);
}

int main(int count, char **arguments)
{
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    size_t largest = atol(arguments[1]);
    size_t common = largest < 4000000 ? largest : 4000000;
    for (size_t len = 0; len < common; len = len * 5 + 1)
        exchange(len, 0);
    for (int round = 0; round < 3 || count > 2; round++)
        exchange(common, round);
    /* Longer messages are for one pair, to save memory. */
    if (largest > common) {
        for (size_t len = largest; len > common && rank % (ranks / 2) == 0; len /= 8)
            exchange(len, 0);
        rest();
    }
    all_to_all(40);
    all_to_all(100000);
    unexpected(300000);
    one_sided(200000);
    int sum;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    check(sum == ranks * (ranks - 1) / 2, "a sum", sizeof sum);
    if (!rank)
        printf("%d ranks agree\n", ranks);
    return MPI_Finalize();
}
