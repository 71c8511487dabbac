/* Preloaded into a program, counts its allocations in the first 8 bytes of $ALLOCATION_COUNT. */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);

static atomic_ullong early, *count = &early;

__attribute__((constructor)) static void start(void)
{
    int fd = open(getenv("ALLOCATION_COUNT"), O_RDWR);
    void *page = mmap(NULL, sizeof *count, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED)
        abort();
    count = page;
    close(fd);
}

void *malloc(size_t size) { ++*count; return __libc_malloc(size); }
void *calloc(size_t items, size_t size) { ++*count; return __libc_calloc(items, size); }
void *realloc(void *old, size_t size) { ++*count; return __libc_realloc(old, size); }

int posix_memalign(void **out, size_t alignment, size_t size)
{
    ++*count;
    *out = __libc_memalign(alignment, size);
    return *out ? 0 : ENOMEM;
}
