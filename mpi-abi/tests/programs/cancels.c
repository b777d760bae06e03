/* ranks: 1 2
 * Of thousands of like receives or sends, every second is cancelled, in several orders. The rest match in order. */
#include "check.h"

enum { COUNT = 4000 };

static MPI_Request requests[COUNT];
static int values[COUNT];

static void cancel_the_odd(int stride) {
    for (int i = 0; i < COUNT; i++) {
        int at = i * stride % COUNT;
        if (at % 2) MPI_Cancel(&requests[at]);
    }
    for (int at = 1; at < COUNT; at += 2) {
        int cancelled;
        MPI_Status status;
        MPI_Wait(&requests[at], &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(cancelled);
    }
    MPI_Barrier(WORLD);
}

int main(void) {
    const int strides[] = {1, 7919, COUNT - 1};
    MPI_Init(NULL, NULL);
    int peer = size_of(WORLD) - 1 - rank_in(WORLD), got;
    for (int i = 0; i < 3; i++) {
        /* The first round's sends wait for their link, and the later ones have left. */
        for (int at = 0; at < COUNT; at++) values[at] = at, MPI_Issend(&values[at], 1, MPI_INT, peer, 0, WORLD, &requests[at]);
        if (i) MPI_Barrier(WORLD);
        cancel_the_odd(strides[i]);
        for (int at = 0; at < COUNT; at += 2) {
            MPI_Recv(&got, 1, MPI_INT, peer, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(got == at);
        }
        MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);

        for (int at = 0; at < COUNT; at++) values[at] = -1, MPI_Irecv(&values[at], 1, MPI_INT, peer, 1, WORLD, &requests[at]);
        cancel_the_odd(strides[i]);
        for (int at = 0; at < COUNT; at += 2) MPI_Send(&at, 1, MPI_INT, peer, 1, WORLD);
        MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
        for (int at = 0; at < COUNT; at++) CHECK(values[at] == (at % 2 ? -1 : at));
    }
    return MPI_Finalize();
}
