/* Event dispatchers and the three ways in which a CNO notifies. */
#include "rig.h"

#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

static DAT_RETURN post_event(DAT_EVD_HANDLE evd)
{
    DAT_EVENT event = {.event_number = DAT_SOFTWARE_EVENT};
    event.event_data.software_event_data.pointer = evd;
    return dat_evd_post_se(evd, &event);
}

static void thresholds_and_sizes(struct rig *rig)
{
    DAT_EVD_HANDLE evd = new_evd(rig, DAT_EVD_SOFTWARE_FLAG);
    DAT_EVENT event;
    DAT_COUNT more;
    CHECK(dat_evd_dequeue(evd, &event) == DAT_QUEUE_EMPTY);
    for (int i = 0; i < 4; i++) {
        GIVES(dat_evd_wait(evd, 1000, 4, &event, &more), DAT_TIMEOUT_EXPIRED);
        CHECK(more == i);
        OK(post_event(evd));
    }
    GIVES(post_event(evd), DAT_QUEUE_FULL);
    GIVES(dat_evd_resize(evd, 2), DAT_INVALID_STATE);
    OK(dat_evd_resize(evd, 5));
    OK(post_event(evd));
    OK(dat_evd_wait(evd, 0, 5, &event, &more));
    CHECK(more == 4 && event.event_data.software_event_data.pointer == evd);
}

static void *wait_for_ever(void *evd)
{
    DAT_EVENT event;
    DAT_COUNT more;
    return (void *)(uintptr_t)dat_evd_wait(evd, DAT_TIMEOUT_INFINITE, 1, &event, &more);
}

/* Returns once the thread waits: only then is a second waiter refused. */
static pthread_t start_waiter(DAT_EVD_HANDLE evd)
{
    pthread_t thread;
    DAT_EVENT event;
    DAT_COUNT more;
    CHECK(pthread_create(&thread, NULL, wait_for_ever, evd) == 0);
    while (DAT_GET_TYPE(dat_evd_wait(evd, 0, 1, &event, &more)) != DAT_INVALID_STATE)
        usleep(1000);
    return thread;
}

static DAT_RETURN outcome(pthread_t thread)
{
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return (uintptr_t)result;
}

static void waking_another_thread(struct rig *rig)
{
    DAT_EVD_HANDLE evd = new_evd(rig, DAT_EVD_SOFTWARE_FLAG);
    pthread_t waiter = start_waiter(evd);
    OK(post_event(evd));
    OK(outcome(waiter));

    waiter = start_waiter(evd);
    OK(dat_evd_set_unwaitable(evd));
    GIVES(outcome(waiter), DAT_INVALID_STATE);
    OK(dat_evd_clear_unwaitable(evd));

    waiter = start_waiter(evd);
    OK(dat_ia_close(rig->ia, DAT_CLOSE_ABRUPT_FLAG));
    GIVES(outcome(waiter), DAT_ABORT);
    rig->ia = NULL;
}

static void a_cno_follows_its_enabled_evds(struct rig *rig)
{
    DAT_EVD_HANDLE evd = new_evd(rig, DAT_EVD_SOFTWARE_FLAG), found;
    DAT_CNO_HANDLE cno;
    OK(dat_cno_create(rig->ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    OK(dat_evd_modify_cno(evd, cno));
    GIVES(dat_cno_free(cno), DAT_INVALID_STATE);
    OK(dat_evd_disable(evd));
    OK(post_event(evd));
    GIVES(dat_cno_wait(cno, 1000, &found), DAT_QUEUE_EMPTY);
    OK(dat_evd_enable(evd));
    OK(dat_cno_wait(cno, PATIENCE, &found));
    CHECK(found == evd);
    OK(dat_evd_free(evd));
    OK(dat_cno_free(cno));
}

static void a_cno_with_a_descriptor(struct rig *rig)
{
    struct pollfd watched = {.events = POLLIN};
    DAT_CNO_HANDLE cno;
    DAT_CNO_PARAM param;
    DAT_EVD_HANDLE found;
    OK(dat_cno_fd_create(rig->ia, &watched.fd, &cno));
    OK(dat_cno_query(cno, DAT_CNO_FIELD_ALL, &param));
    CHECK(param.proxy_type == DAT_PROXY_TYPE_FD && param.proxy.fd == watched.fd);
    OK(dat_evd_modify_cno(rig->requests, cno));
    CHECK(poll(&watched, 1, 0) == 0);
    dial(rig, rig->service);
    CHECK(poll(&watched, 1, PATIENCE / 1000) == 1);
    OK(dat_cno_trigger(cno, &found));
    (void)ARRIVAL(found);
    CHECK(poll(&watched, 1, 0) == 0);
}

static void agent(DAT_PVOID called, DAT_EVD_HANDLE evd)
{
    OK(dat_cr_reject(ARRIVAL(evd).cr_handle, 0, NULL));
    sem_post(called);
}

static void a_cno_with_an_agent(struct rig *rig)
{
    static sem_t called;
    DAT_CNO_HANDLE cno;
    CHECK(sem_init(&called, 0, 0) == 0);
    OK(dat_cno_create(rig->ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    OK(dat_evd_modify_cno(rig->requests, cno));
    OK(dat_cno_modify_agent(cno, (DAT_OS_WAIT_PROXY_AGENT){&called, agent}));
    dial(rig, rig->service);
    CHECK(sem_wait(&called) == 0);
    NEXT(rig->active.connections, DAT_CONNECTION_EVENT_PEER_REJECTED);
}

const struct test event_tests[] = {
    TEST(thresholds_and_sizes),
    TEST(waking_another_thread),
    TEST(a_cno_follows_its_enabled_evds),
    TEST(a_cno_with_a_descriptor),
    TEST(a_cno_with_an_agent),
    {0},
};
