// Sends a number back and forth. Each side adds one to it.
#include "example.h"

enum { SERVICE = 7001, ROUNDS = 100 };

int main(int argc, char **argv)
{
    struct session s = open_session(MPXY_STAGED);
    uint32_t qp = new_qp(s);
    int is_client = argc > 1;

    // Any memory can receive in a staged domain.
    uint64_t received = 0, number = 0;
    struct mpxy_region region = MPXY_NEW(mpxy_region);
    TRY(mpxy_register(s.client, s.domain, &received, sizeof received, MPXY_LOCAL_WRITE, &region));
    struct mpxy_segment segment = {region.id, sizeof received, 0};
    struct mpxy_receive receive =
        MPXY_NEW(mpxy_receive, .qp = qp, .segments = &segment, .segment_count = 1);
    struct mpxy_work send = MPXY_NEW(mpxy_work, .qp = qp, .op = MPXY_OP_SEND,
                                     .flags = MPXY_UNSIGNALED, .inline_data = &number,
                                     .inline_len = sizeof number);

    if (is_client) {
        connect_to(s, qp, argv[1], SERVICE);
    } else {
        start_listening(s, SERVICE);
        TRY(mpxy_accept(s.client, next_event(s).request, qp, NULL, 0));
    }
    for (int round = 0; round < ROUNDS; round++) {
        TRY(mpxy_post_receive(s.client, &receive, 1, NULL));
        if (is_client)
            TRY(mpxy_post(s.client, &send, 1, NULL));
        next_completion(s);
        number = received + 1;
        if (!is_client)
            TRY(mpxy_post(s.client, &send, 1, NULL));
    }
    printf("counted to %llu\n", (unsigned long long)number);
    hang_up(s, qp);
    mpxy_close(s.client);
    return 0;
}
