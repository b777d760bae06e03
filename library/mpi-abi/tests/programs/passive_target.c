/* A target that stays outside MPI is locked, written and read. It needs shm or verbs. ranks: 2 3 */
#include "window.h"

enum { LONGS = 100000, COUNTER = LONGS, DONE };

static long data[LONGS], recvbuf[LONGS];

static void visit(struct window w, int target, int count) {
    for (int i = 0; i < count; i++) data[i] = rank_in(WORLD) + count + i;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, w.win);
    MPI_Put(data, count, MPI_LONG, target, at(w, target, 0), count, MPI_LONG, w.win);
    MPI_Win_flush(target, w.win);
    MPI_Get(recvbuf, count, MPI_LONG, target, at(w, target, 0), count, MPI_LONG, w.win);
    MPI_Win_unlock(target, w.win);
    CHECK(!memcmp(data, recvbuf, count * sizeof(long)));
}

/* Under an exclusive lock, any adapter with atomics does these. Each must see the one before it. */
static void increment(struct window w, int target) {
    long one = 1, first, second, expected, desired, found, last;
    MPI_Aint counter = at(w, target, COUNTER);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, w.win);
    MPI_Fetch_and_op(&one, &first, MPI_LONG, target, counter, MPI_SUM, w.win);
    MPI_Win_flush(target, w.win);
    expected = first + 3, desired = first + 10;
    MPI_Accumulate(&one, 1, MPI_LONG, target, counter, 1, MPI_LONG, MPI_SUM, w.win);
    MPI_Fetch_and_op(&one, &second, MPI_LONG, target, counter, MPI_SUM, w.win);
    MPI_Compare_and_swap(&desired, &expected, &found, MPI_LONG, target, counter, w.win);
    MPI_Fetch_and_op(NULL, &last, MPI_LONG, target, counter, MPI_NO_OP, w.win);
    MPI_Win_unlock(target, w.win);
    CHECK(first % 10 == 0 && second == first + 2 && found == expected && last == desired);
}

int main(void) {
    MPI_Init(NULL, NULL);
    int rank = rank_in(WORLD), size = size_of(WORLD), target = size - 1;
    for (enum flavor flavor = 0; flavor < FLAVORS; flavor++) {
        struct window w = open_window(flavor, DONE + size);
        if (rank == target) {
            for (int origin = 0; origin < target; origin++)
                while (!((volatile long *)w.mine)[DONE + origin]) usleep(1000);
        } else {
            long one = 1;
            for (int count = 1; count <= LONGS; count *= 10) visit(w, target, count);
            /* On one node, the other flavors send accumulates as messages. */
            if (flavor == ALLOCATED) increment(w, target);
            MPI_Win_lock_all(0, w.win);
            MPI_Put(&one, 1, MPI_LONG, target, at(w, target, DONE + rank), 1, MPI_LONG, w.win);
            MPI_Win_unlock_all(w.win);
        }
        close_window(w);
    }
    return MPI_Finalize();
}
