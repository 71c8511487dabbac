/* The rig, and the program's three uses: no argument, "leaks" or "death". */
#include "rig.h"

#include <dirent.h>
#include <stdarg.h>
#include <unistd.h>

#include <dat2/dat_registry.h>

/* libdat2 declares these two but does not export them, so they go through the table here. */
DAT_RETURN dats_get_ia_handle(DAT_IA_HANDLE ia, DAT_IA_HANDLE *translated);

DAT_RETURN dat_cno_fd_create(DAT_IA_HANDLE ia, DAT_FD *fd, DAT_CNO_HANDLE *cno)
{
    OK(dats_get_ia_handle(ia, &ia));
    return DAT_HANDLE_TO_PROVIDER(ia)->cno_fd_create_func(ia, fd, cno);
}

DAT_RETURN dat_cno_trigger(DAT_CNO_HANDLE cno, DAT_EVD_HANDLE *evd)
{
    return DAT_HANDLE_TO_PROVIDER(cno)->cno_trigger_func(cno, evd);
}

void expect_equal(uint32_t got, uint32_t wanted, const char *what, const char *file, int line)
{
    if (got != wanted) {
        fprintf(stderr, "%s:%d: %s gave %#x, not %#x\n", file, line, what, got, wanted);
        exit(1);
    }
}

DAT_EVENT next_event(DAT_EVD_HANDLE evd, uint32_t number, const char *file, int line)
{
    DAT_EVENT event;
    DAT_COUNT more;
    expect_equal(dat_evd_wait(evd, PATIENCE, 1, &event, &more), 0, "the wait", file, line);
    expect_equal(event.event_number, number, "the event", file, line);
    CHECK(event.evd_handle == evd);
    return event;
}

DAT_DTO_COOKIE cookie(uint64_t value)
{
    return (DAT_DTO_COOKIE){.as_64 = value};
}

DAT_EP_STATE state_of(DAT_EP_HANDLE ep)
{
    DAT_EP_STATE state;
    OK(dat_ep_get_status(ep, &state, NULL, NULL));
    return state;
}

DAT_EVD_HANDLE new_evd(const struct rig *rig, DAT_EVD_FLAGS flags)
{
    DAT_EVD_HANDLE evd;
    OK(dat_evd_create(rig->ia, 4, NULL, flags, &evd));
    return evd;
}

struct end new_end(const struct rig *rig)
{
    struct end end = {NULL, new_evd(rig, DAT_EVD_DTO_FLAG), new_evd(rig, DAT_EVD_CONNECTION_FLAG)};
    OK(dat_ep_create(rig->ia, rig->pz, end.transfers, end.transfers, end.connections, NULL, &end.ep));
    return end;
}

struct memory new_memory(const struct rig *rig, void *at, size_t size, DAT_MEM_PRIV_FLAGS rights)
{
    struct memory memory = {NULL, {(uintptr_t)at, size, 0}, {(uintptr_t)at, size, 0}};
    OK(dat_lmr_create(rig->ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = at}, size,
                      rig->pz, rights, DAT_VA_TYPE_VA, &memory.lmr, &memory.local.lmr_context,
                      &memory.remote.rmr_context, NULL, NULL));
    return memory;
}

struct rig open_rig(void)
{
    struct rig rig = {0};
    DAT_IA_ATTR attributes;
    OK(dat_ia_open("ia", 8, &rig.async, &rig.ia));
    OK(dat_ia_query(rig.ia, NULL, DAT_IA_FIELD_ALL, &attributes, 0, NULL));
    rig.address = attributes.ia_address_ptr;
    OK(dat_pz_create(rig.ia, &rig.pz));
    rig.requests = new_evd(&rig, DAT_EVD_CR_FLAG);
    OK(dat_psp_create_any(rig.ia, &rig.service, rig.requests, DAT_PSP_CONSUMER_FLAG, &rig.psp));
    rig.active = new_end(&rig);
    rig.passive = new_end(&rig);
    return rig;
}

void dial(const struct rig *rig, DAT_CONN_QUAL service)
{
    OK(dat_ep_connect(rig->active.ep, rig->address, service, PATIENCE, 0, NULL, 0, 0));
}

void await_connection(const struct rig *rig)
{
    NEXT(rig->active.connections, DAT_CONNECTION_EVENT_ESTABLISHED);
    NEXT(rig->passive.connections, DAT_CONNECTION_EVENT_ESTABLISHED);
}

void connect_rig(const struct rig *rig)
{
    dial(rig, rig->service);
    OK(dat_cr_accept(ARRIVAL(rig->requests).cr_handle, rig->passive.ep, 0, NULL));
    await_connection(rig);
}

static int entries_in(const char *path)
{
    int count = 0;
    DIR *folder = opendir(path);
    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static int mappings(void)
{
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    for (int c; (c = getc(maps)) != EOF;)
        count += c == '\n';
    fclose(maps);
    return count;
}

static void open_and_close(int times, int threads)
{
    static char bytes[10000];
    while (times-- > 0) {
        struct rig rig = open_rig();
        DAT_CNO_HANDLE cno;
        DAT_FD fd;
        OK(dat_cno_fd_create(rig.ia, &fd, &cno));
        new_memory(&rig, bytes, sizeof bytes, DAT_MEM_PRIV_ALL_FLAG);
        OK(dat_ia_close(rig.ia, DAT_CLOSE_ABRUPT_FLAG));
    }
    /* A thread stays listed for a moment after it has been joined. */
    for (int tries = 0; entries_in("/proc/self/task") != threads; tries++, usleep(10000))
        CHECK(tries < 3000);
}

static void leaks(void)
{
    int threads = entries_in("/proc/self/task"), descriptors = entries_in("/proc/self/fd");
    open_and_close(20, threads);
    int before = mappings();
    open_and_close(400, threads);
    CHECK(entries_in("/proc/self/fd") == descriptors);
    /* The C library keeps a few thread stacks and arenas, depending on timing. */
    CHECK(mappings() <= before + 8);
}

static void death(void)
{
    struct rig rig = open_rig();
    DAT_EVENT event;
    DAT_COUNT more;
    connect_rig(&rig);
    OK(dat_ep_post_recv(rig.active.ep, 0, NULL, cookie(5), 0));
    puts("ready");
    DAT_DTO_COMPLETION_EVENT_DATA flushed = DONE(rig.active.transfers);
    CHECK(flushed.status == DAT_DTO_ERR_FLUSHED && flushed.user_cookie.as_64 == 5);
    NEXT(rig.active.connections, DAT_CONNECTION_EVENT_BROKEN);
    NEXT(rig.async, DAT_ASYNC_ERROR_IA_CATASTROPHIC);
    GIVES(dat_evd_wait(rig.requests, DAT_TIMEOUT_INFINITE, 1, &event, &more), DAT_ABORT);
    OK(dat_ep_free(rig.active.ep));
    OK(dat_ia_close(rig.ia, DAT_CLOSE_ABRUPT_FLAG));
}

static void run_all(const struct test *test)
{
    for (; test->run; test++) {
        struct rig rig = open_rig();
        puts(test->name);
        test->run(&rig);
        if (rig.ia)
            OK(dat_ia_close(rig.ia, DAT_CLOSE_ABRUPT_FLAG));
    }
}

int main(int argc, char **argv)
{
    if (argc == 1) {
        run_all(connection_tests);
        run_all(event_tests);
        run_all(transfer_tests);
    } else if (strcmp(argv[1], "leaks") == 0) {
        leaks();
    } else {
        death();
    }
    puts("all passed");
    return 0;
}
