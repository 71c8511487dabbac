/* Two endpoints of one IA, called "ia" in dat.conf, for testing what the stock programs leave out. */
#ifndef RIG_H
#define RIG_H

#include <netinet/in.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <dat2/udat.h>

#include <dat2/dat_ib_extensions.h>

#define PATIENCE (60 * 1000 * 1000)
#define CHECK(condition) expect_equal(!!(condition), 1, #condition, __FILE__, __LINE__)
#define GIVES(call, type) expect_equal(DAT_GET_TYPE(call), type, #call, __FILE__, __LINE__)
#define OK(call) GIVES(call, DAT_SUCCESS)
#define NEXT(evd, number) next_event(evd, number, __FILE__, __LINE__)
#define DONE(evd) NEXT(evd, DAT_DTO_COMPLETION_EVENT).event_data.dto_completion_event_data
#define ARRIVAL(evd) NEXT(evd, DAT_CONNECTION_REQUEST_EVENT).event_data.cr_arrival_event_data

struct end {
    DAT_EP_HANDLE ep;
    DAT_EVD_HANDLE transfers, connections;
};

struct rig {
    DAT_IA_HANDLE ia;
    DAT_EVD_HANDLE async, requests;
    DAT_IA_ADDRESS_PTR address;
    DAT_PZ_HANDLE pz;
    DAT_PSP_HANDLE psp;
    DAT_CONN_QUAL service;
    struct end active, passive;
};

struct memory {
    DAT_LMR_HANDLE lmr;
    DAT_LMR_TRIPLET local;
    DAT_RMR_TRIPLET remote;
};

void expect_equal(uint32_t got, uint32_t wanted, const char *what, const char *file, int line);
DAT_EVENT next_event(DAT_EVD_HANDLE evd, uint32_t number, const char *file, int line);
DAT_DTO_COOKIE cookie(uint64_t value);
DAT_EP_STATE state_of(DAT_EP_HANDLE ep);
DAT_EVD_HANDLE new_evd(const struct rig *rig, DAT_EVD_FLAGS flags);
struct end new_end(const struct rig *rig);
struct memory new_memory(const struct rig *rig, void *at, size_t size, DAT_MEM_PRIV_FLAGS rights);
struct rig open_rig(void);
void dial(const struct rig *rig, DAT_CONN_QUAL service);
void await_connection(const struct rig *rig);
void connect_rig(const struct rig *rig);

/* Each list of tests ends with a null entry. */
struct test {
    const char *name;
    void (*run)(struct rig *);
};
#define TEST(function) {#function, function}
extern const struct test connection_tests[], event_tests[], transfer_tests[];

#endif
