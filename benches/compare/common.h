/* What the programs share. Include it first. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define WORLD MPI_COMM_WORLD

static inline void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "expected %s\n", what);
    MPI_Abort(WORLD, 3);
}

/* The same clock in every process of the node, unlike MPI_Wtime. */
static inline double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

/* Moves the calling thread to one processor, wherever the launcher put it. */
static inline void pin(const char *processor) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(atoi(processor), &one);
    require(sched_setaffinity(0, sizeof one, &one) == 0, "a processor that this job may use");
}

/* The rest is for the two sets of rows, yardstick.c and habits.c. */

/* How long a batch lasts: 20 ms, unless the first argument is another number of them. That one is then dropped. */
static inline double batch_seconds_from(int *argc, char ***argv) {
    double milliseconds = *argc > 1 ? atof((*argv)[1]) : 0;
    if (milliseconds <= 0) return 0.02;
    --*argc, ++*argv;
    return milliseconds / 1e3;
}

/* Each row gets new buffers, so that it does not inherit the huge pages or registrations of the rows before it.
 * They are too long for malloc ever to keep them in its heap. */
enum { ALLOCATED = 64 << 20 };

/* The sizes at which a row also runs: multiples of `unit`, up to `most` bytes, which all ranks may have to share. */
struct sizes {
    int unit, most, shared;
};

/* The bytes that `name` asks for, if it is `row` with another size in place of its last word. Otherwise 0. */
static inline int resized(const char *name, const char *row, const struct sizes *sizes) {
    if (!sizes) return 0;
    size_t family = strrchr(row, '-') + 1 - row;
    if (strncmp(name, row, family)) return 0;
    char *suffix;
    double bytes = strtol(name + family, &suffix, 10);
    if (*suffix == 'K' || *suffix == 'M') bytes *= *suffix++ == 'K' ? 1 << 10 : 1 << 20;
    if (*suffix || suffix == name + family) return 0;
    int ranks;
    MPI_Comm_size(WORLD, &ranks);
    int most = sizes->shared ? sizes->most / ranks : sizes->most;
    if (bytes > 0 && bytes <= most && (int)bytes % sizes->unit == 0) return (int)bytes;
    fprintf(stderr, "%s: the size must be a multiple of %d bytes, up to %d\n", name, sizes->unit, most);
    return MPI_Abort(WORLD, 2);
}

static inline double start_batch(void) {
    MPI_Barrier(WORLD);
    return MPI_Wtime();
}

/* The slowest rank's seconds. */
static inline double end_batch(double start) {
    double seconds = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

/* The rounds that fill a batch, given that so many took so long. */
static inline long rounds_to_fill(double batch_seconds, long rounds, double seconds) {
    return (long)(rounds * batch_seconds / seconds) + 1;
}

static inline int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static inline void print_median(const char *name, double *seconds, int count) {
    int rank;
    MPI_Comm_rank(WORLD, &rank);
    qsort(seconds, count, sizeof *seconds, ascending);
    if (rank == 0) printf("%s %.4f\n", name, seconds[count / 2] * 1e6);
    fflush(stdout);
}
