/* Traffic between two ranks, for any MPI library. Prints what each message costs the adapters of
 * both ranks together, from the stand-in's counts. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
enum { WINDOW = 64, MIB = 1 << 20, COLUMNS = 8 };

static const char *const columns[COLUMNS] = {
    "doorbells", "blueflame_doorbells", "wqes",         "wqes_inline",
    "send_cqes", "receive_cqes",        "scattered_receives", "registrations"};
static long (*count)(const char *);
static int rank;
static long words[WINDOW], exposed[WINDOW], *large;
static MPI_Win window;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "rank %d: %s\n", rank, what);
    MPI_Abort(WORLD, 3);
}

static void pass(long *buffer, int length, int from, long value) {
    if (rank == from) {
        buffer[0] = buffer[length - 1] = value;
        MPI_Send(buffer, length, MPI_LONG, 1 - from, 0, WORLD);
    } else {
        MPI_Recv(buffer, length, MPI_LONG, from, 0, WORLD, MPI_STATUS_IGNORE);
        require(buffer[0] == value && buffer[length - 1] == value, "a message is corrupted");
    }
}

static void pingpong(long round) { pass(words, 1, round % 2, round); }

static void mebibyte(long round) { pass(large, MIB / sizeof *large, 0, round); }

/* As in OSU's message rate: the receiver acknowledges each window. */
static void stream(long round) {
    MPI_Request requests[WINDOW];
    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0) words[i] = round + i, MPI_Isend(&words[i], 1, MPI_LONG, 1, 0, WORLD, &requests[i]);
        else MPI_Irecv(&words[i], 1, MPI_LONG, 0, 0, WORLD, &requests[i]);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < WINDOW; i++) require(words[i] == round + i, "a message is corrupted");
    pass(words, 1, 1, round);
}

static void puts_and_flush(long round) {
    if (rank == 1) return;
    for (int i = 0; i < WINDOW; i++) {
        words[i] = round + i;
        MPI_Put(&words[i], 1, MPI_LONG, 1, i, 1, MPI_LONG, window);
    }
    MPI_Win_flush(1, window);
}

/* The counts after some rounds. The pause lets the adapters finish, and keeps the next traffic out. */
static void run(void (*pattern)(long), int rounds, long *counts) {
    for (int round = 0; round < rounds; round++) pattern(round);
    MPI_Barrier(WORLD);
    usleep(50000);
    for (int i = 0; i < COLUMNS; i++) counts[i] = count(columns[i]);
    usleep(50000);
}

static void measure(const char *name, void (*pattern)(long), int rounds, int messages_per_round) {
    long warm[COLUMNS], empty[COLUMNS], full[COLUMNS];
    run(pattern, rounds, warm);
    run(pattern, 0, empty);
    run(pattern, rounds, full);
    /* Less what a run costs without messages. */
    for (int i = 0; i < COLUMNS; i++) full[i] -= empty[i] + (empty[i] - warm[i]);
    MPI_Allreduce(MPI_IN_PLACE, full, COLUMNS, MPI_LONG, MPI_SUM, WORLD);
    if (rank == 1) return;
    printf("%-22s", name);
    for (int i = 0; i < COLUMNS; i++) printf(" %10.2f", (double)full[i] / rounds / messages_per_round);
    printf("\n");
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    count = (long (*)(const char *))dlsym(RTLD_DEFAULT, "mlx5_standin_count");
    require(count != NULL, "run this under testing/mlx5/with");
    require((large = calloc(MIB, 1)) != NULL, "out of memory");
    if (rank == 0)
        printf("%-22s %10s %10s %10s %10s %10s %10s %10s %10s\n", "for each message", "doorbells",
               "BlueFlame", "WQEs", "inline", "send CQEs", "recv CQEs", "scattered", "reg. MRs");
    measure("8 B ping-pong", pingpong, 1024, 1);
    measure("8 B, windows of 64", stream, 64, WINDOW);
    measure("1 MiB", mebibyte, 32, 1);
    MPI_Win_create(exposed, sizeof exposed, sizeof *exposed, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    measure("8 B put, 64 to a flush", puts_and_flush, 64, WINDOW);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    require(rank == 0 || exposed[1] == 64, "a put is lost");
    MPI_Finalize();
    return 0;
}
