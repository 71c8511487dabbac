/* What programs lean on in an adapter, and its memory safety.
 * Usage: adapter SOCKET SOCKET [PID], where PID is the second daemon's, which is killed last. */
#include "rig.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <malloc.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <sys/wait.h>

enum { PAGE = 4096, SIZE = 64 * PAGE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS, RW = PROT_READ | PROT_WRITE };

static struct end a, b;
static char *local;
static struct ibv_mr *local_mr;
static char **sockets;

static char *map(void *at, size_t len, int flags)
{
    char *memory = mmap(at, len, RW, ANONYMOUS | flags, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

/* Maps in a way that no library can see. */
static void map_unseen(void *at, size_t len)
{
    void *(*direct)(void *, size_t, int, int, int, off_t) = dlsym(dlopen("libc.so.6", RTLD_NOW), "mmap");
    CHECK(direct(at, len, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == at);
}

static struct ibv_mr *expose(void *at, size_t len)
{
    struct ibv_mr *mr = ibv_reg_mr(b.pd, at, len, ALL);
    CHECK(mr);
    return mr;
}

static void post(struct end *from, int opcode, struct ibv_sge sge, uintptr_t at, uint32_t rkey, int flags)
{
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode,
                                   .send_flags = IBV_SEND_SIGNALED | flags, .wr.rdma = {at, rkey}};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        wr.wr.atomic = (typeof(wr.wr.atomic)){at, 1, 0, rkey};
    CHECK(!ibv_post_send(from->qp, &wr, &bad));
}

static struct ibv_sge local_bytes(size_t len)
{
    return (struct ibv_sge){(uintptr_t)local, len, local_mr->lkey};
}

static void post_receive(struct ibv_mr *mr, uintptr_t at, size_t len)
{
    struct ibv_recv_wr *bad, wr = {.sg_list = &(struct ibv_sge){at, len, mr->lkey}, .num_sge = 1};
    CHECK(!ibv_post_recv(b.qp, &wr, &bad));
}

/* One access on a new connection. Returns its status. */
static int access_once(int opcode, struct ibv_mr *mr, uintptr_t at, size_t len)
{
    join(&a, &b);
    memset(local, 'w', len);
    if (opcode == IBV_WR_SEND)
        post_receive(mr, at, len);
    post(&a, opcode, local_bytes(len), at, mr->rkey, 0);
    int status = await(a.sent).status;
    /* A short send is acknowledged before the receiver's library stores it. */
    return opcode == IBV_WR_SEND && status == IBV_WC_SUCCESS ? (int)await(b.received).status : status;
}

static int holds_only(const char *memory, size_t len, char byte)
{
    return memory[0] == byte && !memcmp(memory, memory + 1, len - 1);
}

/* Every kind of access to the range fails. If it is `mapped`, it is neither changed nor read. */
static void expect_barred(struct ibv_mr *mr, uintptr_t at, size_t len, int mapped)
{
    const struct { int opcode; size_t len; } kinds[] = {
        {IBV_WR_RDMA_WRITE, 8}, {IBV_WR_RDMA_WRITE, len}, {IBV_WR_RDMA_READ, len},
        {IBV_WR_SEND, 8}, {IBV_WR_ATOMIC_FETCH_AND_ADD, 8}};
    if (mapped)
        memset((char *)at, 's', len);
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        CHECK(access_once(kinds[i].opcode, mr, at, kinds[i].len) != IBV_WC_SUCCESS);
        CHECK(!memchr(local, 's', kinds[i].len));
    }
    CHECK(!mapped || holds_only((char *)at, len, 's'));
    CHECK(!ibv_dereg_mr(mr));
}

static void unmapped_memory(void)
{
    for (int way = 0; way < 6; way++) {
        char *memory = map(NULL, SIZE, 0), *elsewhere = map(NULL, SIZE, 0);
        struct ibv_mr *mr = expose(memory, SIZE);
        CHECK(access_once(IBV_WR_RDMA_WRITE, mr, (uintptr_t)memory, SIZE) == IBV_WC_SUCCESS);
        CHECK(holds_only(memory, SIZE, 'w'));
        int (*unseen)(void *, size_t) = dlsym(dlopen("libc.so.6", RTLD_NOW), "munmap");
        switch (way) {
        case 0: munmap(memory, SIZE); map_unseen(memory, SIZE); break;
        case 1: syscall(SYS_munmap, memory, SIZE); map_unseen(memory, SIZE); break;
        case 2: map(memory, SIZE, MAP_FIXED); break;
        case 3: unseen(memory, SIZE); map(memory, SIZE, MAP_FIXED_NOREPLACE); break;
        case 4:
            CHECK(mremap(memory, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
            map_unseen(memory, SIZE);
            break;
        case 5: CHECK(mremap(elsewhere, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, memory) == memory);
        }
        /* A new region for the new memory works beside the stale one. */
        struct ibv_mr *fresh = expose(memory, SIZE);
        expect_barred(mr, (uintptr_t)memory, SIZE, 1);
        CHECK(access_once(IBV_WR_RDMA_WRITE, fresh, (uintptr_t)memory, SIZE) == IBV_WC_SUCCESS);
        CHECK(!ibv_dereg_mr(fresh));
    }
}

static void partly_unmapped_memory(void)
{
    char *memory = map(NULL, 3 * PAGE, 0);
    struct ibv_mr *mr = expose(memory, 3 * PAGE);
    CHECK(munmap(memory + 1, PAGE) == -1);
    map(memory + PAGE, PAGE, MAP_FIXED);
    for (int page = 0; page < 3; page += 2)
        CHECK(access_once(IBV_WR_RDMA_WRITE, mr, (uintptr_t)memory + page * PAGE, PAGE) == IBV_WC_SUCCESS);
    expect_barred(mr, (uintptr_t)memory + PAGE, PAGE, 1);
}

static void freed_memory(void)
{
    CHECK(mallopt(M_MMAP_THRESHOLD, SIZE));
    for (int shrink = 0; shrink < 2; shrink++) {
        char *block = malloc(64 * SIZE);
        struct ibv_mr *mr = expose(block, 64 * SIZE);
        uintptr_t inside = ((uintptr_t)block + 32 * SIZE) / PAGE * PAGE;
        if (shrink)
            CHECK((block = realloc(block, 2 * SIZE)) == mr->addr);
        else
            free(block);
        map_unseen((void *)inside, SIZE);
        CHECK(!shrink || access_once(IBV_WR_RDMA_WRITE, mr, (uintptr_t)mr->addr, SIZE) == IBV_WC_SUCCESS);
        expect_barred(mr, inside, SIZE, 1);
    }
    /* A cache keeps its region for a block that is freed and allocated again. */
    char *block = malloc(1000);
    struct ibv_mr *mr = expose(block, 1000);
    free(block);
    CHECK((block = malloc(1000)) == mr->addr);
    CHECK(access_once(IBV_WR_RDMA_WRITE, mr, (uintptr_t)block, 1000) == IBV_WC_SUCCESS);
    CHECK(!ibv_dereg_mr(mr));
}

/* Whether nothing is mapped at the page. */
static int is_gone(uintptr_t page)
{
    return msync((void *)page, PAGE, MS_ASYNC) && errno == ENOMEM;
}

/* Registers a page of the block, which must be unmapped before `expect_replaced`. */
static struct ibv_mr *expose_page(char *inside)
{
    return expose((void *)((uintptr_t)inside / PAGE * PAGE), PAGE);
}

static void expect_replaced(struct ibv_mr *mr)
{
    void *page = mr->addr;
    map_unseen(page, PAGE);
    expect_barred(mr, (uintptr_t)page, PAGE, 1);
    CHECK(!munmap(page, PAGE));
}

static void *expose_stack(void *unused)
{
    char bytes[3 * PAGE];
    return unused ? NULL : expose_page(bytes + PAGE);
}

/* A thread's allocator adds a heap of 64 MiB when one is full, and unmaps it when it is empty. */
static void *expose_heap(void *unused)
{
    enum { BLOCKS = 1500 };
    static char *blocks[BLOCKS];
    for (int i = 0; i < BLOCKS; i++)
        CHECK(blocks[i] = malloc(SIZE / 4));
    /* Registering allocates too, so another thread does that. */
    pthread_t thread;
    void *mr;
    CHECK(!pthread_create(&thread, NULL, (void *(*)(void *))expose_page, blocks[BLOCKS - 1]));
    CHECK(!pthread_join(thread, &mr));
    for (int i = BLOCKS - 1; i >= 0; i--)
        free(blocks[i]);
    return unused ? NULL : mr;
}

/* The C library and the dynamic linker unmap these without a symbol that could be replaced. */
static void memory_that_glibc_unmaps(void)
{
    pthread_t thread;
    pthread_attr_t large;
    void *mr;
    CHECK(!pthread_attr_init(&large) && !pthread_attr_setstacksize(&large, 64 << 20));
    CHECK(!pthread_create(&thread, &large, expose_stack, NULL) && !pthread_join(thread, &mr));
    expect_replaced(mr);
    CHECK(!pthread_create(&thread, NULL, expose_heap, NULL) && !pthread_join(thread, &mr));
    expect_replaced(mr);

    void *library = dlopen("libBrokenLocale.so.1", RTLD_NOW);
    mr = expose_page(dlsym(library, "__ctype_get_mb_cur_max"));
    CHECK(!dlclose(library));
    expect_replaced(mr);

    /* With its next page taken, a block has to move to grow. */
    char *block = malloc(64 * SIZE);
    mr = expose_page(block + SIZE);
    mmap(block + malloc_usable_size(block), PAGE, PROT_NONE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    CHECK(block = realloc(block, 128 * SIZE));
    expect_replaced(mr);
    free(block);

    /* The heap shrinks, and then grows again over the same addresses. */
    CHECK(mallopt(M_MMAP_MAX, 0) && (block = malloc(256 * SIZE)));
    mr = expose_page(block + 128 * SIZE);
    uintptr_t page = (uintptr_t)((struct ibv_mr *)mr)->addr;
    ((void (*)(void *))dlsym(RTLD_DEFAULT, "__libc_free"))(block);
    CHECK(is_gone(page) && (block = malloc(256 * SIZE)) && page - (uintptr_t)block < 255 * SIZE);
    CHECK(mallopt(M_MMAP_MAX, 65536));
    expect_barred(mr, page, PAGE, 1);
    free(block);
}

/* A mapping that grows in place keeps its regions, even if only a part of it is registered. */
static void growing_memory(void)
{
    char *memory = map(NULL, 2 * SIZE, 0);
    CHECK(!munmap(memory + SIZE, SIZE));
    struct ibv_mr *mr = expose(memory + PAGE, PAGE);
    CHECK(mremap(memory, SIZE, 2 * SIZE, MREMAP_MAYMOVE) == memory);
    CHECK(access_once(IBV_WR_RDMA_WRITE, mr, (uintptr_t)mr->addr, PAGE) == IBV_WC_SUCCESS);
    CHECK(!ibv_dereg_mr(mr) && !munmap(memory, 2 * SIZE));
}

/* Makes system calls as Go or a program's own assembly does: no library takes part. */
static long (*inline_call)(long, ...);

static void *churn(void *unused)
{
    for (int round = 0; round < 30; round++) {
        char *memory = map(NULL, PAGE, 0);
        struct ibv_mr *mr = ibv_reg_mr(b.pd, memory, PAGE, ALL);
        /* That fails if an event about earlier memory at this address has reached the new region. */
        CHECK(mr && !ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, b.pd, NULL, 0, 0));
        CHECK(!inline_call(SYS_munmap, memory, PAGE) && !ibv_dereg_mr(mr));
    }
    return unused;
}

static void memory_unmapped_inline(void)
{
    struct utsname system;
    inline_call = dlsym(dlopen("libc.so.6", RTLD_NOW), "syscall");
    int events = inline_call(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
    if (events < 0 || close(events) || uname(&system) || strverscmp(system.release, "6.11") < 0) {
        puts("skipped: it needs userfaultfd and Linux 6.11");
        return;
    }
    for (int way = 0; way < 3; way++) {
        char *elsewhere = map(NULL, 2 * SIZE, 0), *memory = elsewhere + SIZE;
        struct ibv_mr *mr = expose(memory, SIZE);
        if (way == 0)
            CHECK(!inline_call(SYS_munmap, memory, SIZE));
        if (way == 1)
            CHECK(inline_call(SYS_mremap, memory, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) > 0);
        CHECK(inline_call(SYS_mmap, memory, SIZE, RW, ANONYMOUS | MAP_FIXED, -1, 0L) == (long)memory);
        expect_barred(mr, (uintptr_t)memory, SIZE, 1);
    }
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_create(&threads[i], NULL, churn, NULL));
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_join(threads[i], NULL));

    /* The program can still have the range for a userfaultfd of its own, as libfabric does. */
    char *memory = map(NULL, SIZE, 0);
    struct ibv_mr *mr = expose(memory, SIZE);
    struct uffdio_register range = {.range = {(uintptr_t)memory, SIZE}, .mode = UFFDIO_REGISTER_MODE_MISSING};
    events = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
    CHECK(!ioctl(events, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}));
    CHECK(!ioctl(events, UFFDIO_REGISTER, &range) && !close(events) && !ibv_dereg_mr(mr));
}

static void detached_memory(void)
{
    int segment = shmget(IPC_PRIVATE, SIZE, 0600);
    char *memory = shmat(segment, NULL, 0);
    CHECK(memory != MAP_FAILED && !shmctl(segment, IPC_RMID, NULL));
    struct ibv_mr *mr = expose(memory, SIZE);
    CHECK(!shmdt(memory));
    map_unseen(memory, SIZE);
    expect_barred(mr, (uintptr_t)memory, SIZE, 1);
}

static sigjmp_buf recovery;

static void on_fault(int signal)
{
    siglongjmp(recovery, signal);
}

static void faulting_memory(void)
{
    static const char constant[PAGE] = "constant";
    struct sigaction before, ours = {.sa_handler = on_fault};
    CHECK(!sigaction(SIGSEGV, &ours, &before) && before.sa_handler == SIG_DFL);
    CHECK(signal(SIGBUS, on_fault) == SIG_DFL);

    struct ibv_mr *mr = expose((void *)constant, PAGE);
    CHECK(access_once(IBV_WR_RDMA_WRITE, mr, (uintptr_t)constant, PAGE) != IBV_WC_SUCCESS);
    CHECK(access_once(IBV_WR_RDMA_READ, mr, (uintptr_t)constant, PAGE) == IBV_WC_SUCCESS);
    CHECK(!strcmp(local, "constant") && !ibv_dereg_mr(mr));

    int file = memfd_create("short", 0);
    CHECK(!ftruncate(file, SIZE));
    char *memory = mmap(NULL, SIZE, RW, MAP_SHARED, file, 0);
    mr = expose(memory, SIZE);
    CHECK(!ftruncate(file, 0));
    expect_barred(mr, (uintptr_t)memory, SIZE, 0);

    static volatile char *guarded;
    guarded = map(NULL, SIZE, 0);
    mr = expose((void *)guarded, SIZE);
    CHECK(!mprotect((void *)guarded, SIZE, PROT_NONE));
    expect_barred(mr, (uintptr_t)guarded, SIZE, 0);
    CHECK(!ibv_reg_mr(b.pd, (void *)guarded, SIZE, 0) && errno == EFAULT);

    /* The program's own faults still reach its handler, and end it without one. */
    if (!sigsetjmp(recovery, 1)) {
        *guarded = 1;
        CHECK(!"a fault");
    }
    CHECK(signal(SIGSEGV, SIG_DFL) == on_fault && signal(SIGBUS, SIG_DFL) == on_fault);
    int status;
    pid_t child = fork();
    if (!child)
        _exit(*guarded);
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

/* The memory is replaced while writes to it are under way. */
static void unmapping_under_load(void)
{
    for (int round = 0; round < 10; round++) {
        char *memory = map(NULL, SIZE, 0);
        struct ibv_mr *mr = expose(memory, SIZE);
        join(&a, &b);
        memset(local, 'w', SIZE);
        for (int i = 0; i < DEPTH; i++)
            post(&a, IBV_WR_RDMA_WRITE, local_bytes(SIZE), (uintptr_t)memory, mr->rkey, 0);
        CHECK(await(a.sent).status == IBV_WC_SUCCESS);
        map(memory, SIZE, MAP_FIXED);
        for (int i = 1; i < DEPTH; i++)
            await(a.sent);
        CHECK(holds_only(memory, SIZE, 0) && !ibv_dereg_mr(mr) && !munmap(memory, SIZE));
    }
}

static void progress_without_calls(void)
{
    volatile char *memory = map(NULL, SIZE, 0);
    struct ibv_mr *mr = expose((void *)memory, SIZE);
    join(&a, &b);
    memset(local, 'w', SIZE);
    post(&a, IBV_WR_RDMA_WRITE, local_bytes(SIZE), (uintptr_t)memory, mr->rkey, 0);
    for (time_t deadline = time(NULL) + PATIENCE; !memory[SIZE - 1]; sched_yield())
        CHECK(time(NULL) < deadline);
    CHECK(holds_only((char *)memory, SIZE, 'w') && await(a.sent).status == IBV_WC_SUCCESS);

    struct ibv_cq *cq;
    void *context;
    CHECK(!fcntl(b.channel->fd, F_SETFL, O_NONBLOCK) && !ibv_req_notify_cq(b.received, 1));
    for (int i = 0; i < 3; i++)
        post_receive(mr, (uintptr_t)memory, SIZE);
    post(&a, IBV_WR_SEND, local_bytes(8), 0, 0, 0);
    CHECK(await(b.received).byte_len == 8 && !is_readable(b.channel->fd, 0));
    post(&a, IBV_WR_SEND, local_bytes(SIZE), 0, 0, IBV_SEND_SOLICITED);
    post(&a, IBV_WR_SEND, local_bytes(9), 0, 0, IBV_SEND_SOLICITED);
    CHECK(is_readable(b.channel->fd, PATIENCE));
    CHECK(await(b.received).byte_len == SIZE && await(b.received).byte_len == 9);
    CHECK(!ibv_get_cq_event(b.channel, &cq, &context) && cq == b.received);
    CHECK(ibv_get_cq_event(b.channel, &cq, &context) == -1 && errno == EAGAIN);
    ibv_ack_cq_events(b.received, 1);
    CHECK(!fcntl(b.channel->fd, F_SETFL, 0) && !ibv_dereg_mr(mr));
}

/* Receives that are posted before any queue pair uses the queue, with bad ones among them. */
static void shared_receives(enum ibv_qp_type type)
{
    static char into[PAGE];
    struct ibv_mr *mr = expose(into, PAGE);
    struct ibv_srq *srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}});
    CHECK(srq);
    for (int id = 0; id < 5; id++) {
        struct ibv_sge sge = {(uintptr_t)into, PAGE, mr->lkey ^ (id % 2 ? 0x5500 : 0)};
        struct ibv_recv_wr *bad, wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1};
        CHECK(!ibv_post_srq_recv(srq, &wr, &bad));
    }
    for (uint64_t id = 0; id < 3; id++) {
        renew(&a, type, NULL);
        renew(&b, type, srq);
        make_ready(&a, &b, 7);
        make_ready(&b, &a, 7);
        struct ibv_qp_attr attr = towards(&a, &b);
        struct ibv_sge sge = local_bytes(8);
        struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
                                       .wr.ud = {ibv_create_ah(a.pd, &attr.ah_attr), b.qp->qp_num, QKEY}};
        memset(local, 'a' + id, 8);
        CHECK(!ibv_post_send(a.qp, &wr, &bad));
        struct ibv_wc wc = await(b.received);
        CHECK(wc.wr_id == id && wc.qp_num == b.qp->qp_num && !ibv_destroy_ah(wr.wr.ud.ah));
        CHECK(wc.status == (id == 1 ? IBV_WC_LOC_PROT_ERR : IBV_WC_SUCCESS));
        CHECK(id == 1 || holds_only(into + wc.byte_len - 8, 8, 'a' + id));
    }
    if (type == IBV_QPT_RC) {
        /* A message of no bytes needs no memory. */
        post(&a, IBV_WR_SEND, local_bytes(0), 0, 0, 0);
        struct ibv_wc wc = await(b.received);
        CHECK(wc.wr_id == 3 && wc.status == IBV_WC_SUCCESS && await(a.sent).status == IBV_WC_SUCCESS);
    }
    struct ibv_qp_init_attr other = {.send_cq = b.sent, .recv_cq = b.received, .srq = srq,
                                     .qp_type = type == IBV_QPT_RC ? IBV_QPT_UD : IBV_QPT_RC};
    CHECK(!ibv_create_qp(b.pd, &other) && errno == EOPNOTSUPP && ibv_destroy_srq(srq) == EBUSY);
    renew(&b, IBV_QPT_RC, NULL);
    CHECK(!ibv_destroy_srq(srq) && !ibv_dereg_mr(mr));
}

static void *wait_for_event(void *channel)
{
    struct ibv_cq *cq;
    void *context;
    ibv_get_cq_event(channel, &cq, &context);
    return NULL;
}

static void cancelling(void)
{
    pthread_t thread;
    void *result;
    CHECK(!pthread_create(&thread, NULL, wait_for_event, b.channel) && !pthread_cancel(thread));
    CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
}

static uint64_t counter;

/* Adds 200 to the counter, over a connection of its own in the shared contexts. */
static void *count(void *mr)
{
    struct end from = a, to = b;
    from.qp = to.qp = NULL;
    CHECK(from.sent = from.received = ibv_create_cq(a.context, 16, NULL, NULL, 0));
    CHECK(to.sent = to.received = ibv_create_cq(b.context, 16, NULL, NULL, 0));
    join(&from, &to);
    for (uint64_t i = 0, old = 0, last = 0; i < 200; i++, last = old) {
        struct ibv_mr *result = ibv_reg_mr(a.pd, &old, 8, IBV_ACCESS_LOCAL_WRITE);
        CHECK(result);
        post(&from, IBV_WR_ATOMIC_FETCH_AND_ADD, (struct ibv_sge){(uintptr_t)&old, 8, result->lkey},
             (uintptr_t)&counter, ((struct ibv_mr *)mr)->rkey, 0);
        CHECK(await(from.sent).status == IBV_WC_SUCCESS && (!i || old > last) && !ibv_dereg_mr(result));
    }
    CHECK(!ibv_destroy_qp(from.qp) && !ibv_destroy_qp(to.qp));
    return NULL;
}

static void threads_and_forks(void)
{
    pthread_t threads[4];
    struct ibv_mr *mr = expose(&counter, 8);
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_create(&threads[i], NULL, count, mr));
    for (int i = 0; i < 4; i++) {
        int status;
        pid_t child = fork();
        if (!child) {
            /* It tidies up its copies, and then uses the device for itself. */
            CHECK(!ibv_dereg_mr(mr) && !ibv_destroy_qp(b.qp) && !ibv_close_device(b.context));
            a = open_end(sockets[0], 0);
            b = open_end(sockets[1], 0);
            CHECK(local_mr = ibv_reg_mr(a.pd, local, SIZE, ALL));
            CHECK(access_once(IBV_WR_RDMA_WRITE, expose(&counter, 8), (uintptr_t)&counter, 8) == IBV_WC_SUCCESS);
            _exit(!holds_only((char *)&counter, 8, 'w'));
        }
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_join(threads[i], NULL));
    CHECK(counter == 800 && !ibv_dereg_mr(mr));
}

static void symbols(void)
{
    void *verbs = dlopen("libibverbs.so", RTLD_NOW), *cm = dlopen("librdmacm.so.1", RTLD_NOW);
    CHECK(verbs && dlvsym(verbs, "ibv_reg_mr_iova2", "IBVERBS_1.8") == ibv_reg_mr_iova2);
    CHECK(cm && dlvsym(cm, "rdma_establish", "RDMACM_1.2") == rdma_establish);
    /* Libraries that patch the code of `munmap` must find the C library's. */
    CHECK(dlsym(RTLD_DEFAULT, "munmap") == dlsym(dlopen("libc.so.6", RTLD_NOW), "munmap"));
}

static void death_of_a_daemon(pid_t daemon)
{
    struct ibv_async_event event;
    struct ibv_wc wc;
    struct ibv_mr *mr = expose(&counter, 8);
    join(&a, &b);
    post_receive(mr, (uintptr_t)&counter, 8);
    post(&a, IBV_WR_RDMA_READ, local_bytes(8), (uintptr_t)&counter, mr->rkey, 0);
    CHECK(await(a.sent).status == IBV_WC_SUCCESS && !ibv_req_notify_cq(b.received, 0));
    CHECK(!kill(daemon, SIGKILL) && is_readable(b.channel->fd, PATIENCE));
    CHECK(await(b.received).status == IBV_WC_WR_FLUSH_ERR && ibv_poll_cq(b.received, 1, &wc) < 0);
    CHECK(!ibv_get_async_event(b.context, &event) && event.event_type == IBV_EVENT_DEVICE_FATAL);
    ibv_ack_async_event(&event);
    post(&a, IBV_WR_SEND, local_bytes(8), 0, 0, 0);
    CHECK(await(a.sent).status != IBV_WC_SUCCESS);
    CHECK(!ibv_dereg_mr(mr) && !ibv_destroy_qp(b.qp) && !ibv_destroy_cq(b.received));
    CHECK(!is_readable(b.channel->fd, 0) && !ibv_close_device(b.context));
}

#define RUN(test) (puts(#test), test)

int main(int count, char **arguments)
{
    CHECK(count >= 3);
    setbuf(stdout, NULL);
    sockets = arguments + 1;
    a = open_end(sockets[0], 0);
    b = open_end(sockets[1], 0);
    CHECK(local_mr = ibv_reg_mr(a.pd, local = map(NULL, SIZE, 0), SIZE, ALL));
    if (getenv("PMI_RANK")) {
        /* As a rank does that ignores every error. */
        CHECK(!kill(atoi(arguments[3]), SIGKILL));
        for (struct ibv_wc wc;; usleep(1000))
            ibv_poll_cq(b.sent, 1, &wc);
    }
    RUN(symbols());
    RUN(progress_without_calls());
    RUN(cancelling());
    RUN(shared_receives(IBV_QPT_RC));
    RUN(shared_receives(IBV_QPT_UD));
    RUN(growing_memory());
    RUN(threads_and_forks());
    /* After this the library has no userfaultfd, as in many containers. */
    RUN(memory_unmapped_inline());
    RUN(unmapped_memory());
    RUN(partly_unmapped_memory());
    RUN(freed_memory());
    RUN(memory_that_glibc_unmaps());
    RUN(detached_memory());
    RUN(faulting_memory());
    RUN(unmapping_under_load());
    if (count > 3)
        RUN(death_of_a_daemon(atoi(arguments[3])));
    puts("passed");
}
