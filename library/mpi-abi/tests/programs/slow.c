/* Programs with one planted cause each, for the profile. A comment marks each line that a test looks for. */
#include <signal.h>
#include <unistd.h>

#include "check.h"

static int own, count;
static char data[1 << 16];

static void allreduce(int late) {
    for (int step = 0; step < 10; step++) {
        double value = step;
        usleep(own == late ? 60000 : late < 0 ? 100000 : 1000);
        MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD); /* allreduce */
    }
}

/* Only one rank waits for the late one itself. */
static void chain(void) {
    for (int step = 0; step < 10; step++) {
        if (own == 0) usleep(60000);
        if (own > 0) MPI_Recv(data, sizeof data, MPI_CHAR, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* chain */
        if (own < count - 1) MPI_Send(data, 1000, MPI_CHAR, own + 1, 0, MPI_COMM_WORLD);
    }
}

static void exchange(int times, int bytes) {
    for (int step = 0; step < times; step++) {
        MPI_Send(data, bytes, MPI_CHAR, own ^ 1, 0, MPI_COMM_WORLD); /* exchange */
        MPI_Recv(data, bytes, MPI_CHAR, own ^ 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

static void flood(void) {
    for (int step = 0; step < 200000; step++) {
        if (own == 0) MPI_Send(data, 8, MPI_CHAR, 1, 0, MPI_COMM_WORLD); /* flood */
        if (own == 1) MPI_Recv(data, 8, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

static void starved(void) {
    static MPI_Request requests[2000];
    for (int at = 0; own == 0 && at < 2000; at++) MPI_Isend(data, 4000, MPI_CHAR, 1, 0, MPI_COMM_WORLD, &requests[at]);
    MPI_Barrier(MPI_COMM_WORLD);
    if (own == 0) MPI_Waitall(2000, requests, MPI_STATUSES_IGNORE);
    for (int at = 0; own == 1 && at < 2000; at++) MPI_Recv(data, 4000, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void compute(void) {
    for (double end = MPI_Wtime() + 0.3; MPI_Wtime() < end;) continue;
}

static void file(void) {
    MPI_File handle;
    MPI_File_open(MPI_COMM_WORLD, "data", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &handle);
    for (int at = 0; at < 20000; at++) MPI_File_write_at(handle, 16 * at, data, 16, MPI_CHAR, MPI_STATUS_IGNORE); /* file */
    MPI_File_close(&handle);
}

static void __attribute__((noinline)) recurse(int depth) {
    if (depth > 0) recurse(depth - 1);
    MPI_Barrier(MPI_COMM_SELF); /* recursion */
}

static void regions(void) {
    int counts[2] = {3, 5}, taken[2] = {own ? 5 : 3, own ? 5 : 3}, places[2] = {0, 8};
    for (int step = 0; step < 3; step++) {
        MPI_Pcontrol(1, "<b>solve</b>\033[31m");
        MPI_Barrier(MPI_COMM_WORLD); /* first */
        MPI_Pcontrol(7);
        MPI_Barrier(MPI_COMM_WORLD); /* second */
        MPI_Alltoallv(data, counts, places, MPI_INT, data + 1000, taken, places, MPI_INT, MPI_COMM_WORLD);
        MPI_Pcontrol(-7);
        MPI_Pcontrol(-1, "<b>solve</b>\033[31m");
    }
    MPI_Send(data, 100, MPI_CHAR, MPI_PROC_NULL, 0, MPI_COMM_WORLD);
    recurse(99);
    MPI_Pcontrol(0);
    MPI_Bcast(data, 1, MPI_CHAR, 0, MPI_COMM_WORLD);
    MPI_Pcontrol(1);
    MPI_Pcontrol(-1, (char *)8);
}

static void never(int aborts) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (own == 0) MPI_Recv(data, 1, MPI_CHAR, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* never */
    usleep(aborts ? 300000 : 60000000);
    MPI_Abort(MPI_COMM_WORLD, 3);
}

static void (*replaced)(int);

static void pass_on(int number) {
    replaced(number);
}

static void chained(void) {
    replaced = signal(SIGTERM, pass_on);
    raise(SIGTERM);
    compute();
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &own);
    MPI_Comm_size(MPI_COMM_WORLD, &count);
    const char *name = argv[1];
    CHECK(chdir(argv[2]) == 0);
    if (!strcmp(name, "late")) allreduce(1);
    if (!strcmp(name, "balanced")) allreduce(-1);
    if (!strcmp(name, "chain")) chain();
    if (!strcmp(name, "exchange")) exchange(300, 1000);
    if (!strcmp(name, "flood")) flood();
    if (!strcmp(name, "starved")) starved();
    if (!strcmp(name, "compute")) compute();
    if (!strcmp(name, "file")) file();
    if (!strcmp(name, "regions")) regions();
    if (!strcmp(name, "chained")) chained();
    if (!strcmp(name, "deadlock")) MPI_Ssend(data, 1, MPI_CHAR, own ^ 1, 0, MPI_COMM_WORLD);
    if (!strcmp(name, "abort")) never(1);
    if (!strcmp(name, "hang")) never(0);
    return MPI_Finalize();
}
