/* Preloaded, it prints the time that a rank spends in the calls below, the same way on any library.
 * No call has more than 12 arguments, and each is an integer or a pointer, so one prototype suits all. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <time.h>

typedef int Call(long, long, long, long, long, long, long, long, long, long, long, long);

static long long nanoseconds;

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* Python opens the library privately, so it is asked for by its name. */
static Call *find(const char *name) {
    void *library = dlopen("libmpi.so.12", RTLD_LAZY | RTLD_NOLOAD);
    return (Call *)dlsym(library ? library : dlopen("libmpi.so.40", RTLD_LAZY | RTLD_NOLOAD), name);
}

#define TIMED(name)                                                                                    \
    int MPI_##name(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j,     \
                   long k, long l) {                                                                   \
        static Call *call;                                                                             \
        if (!call) call = find("PMPI_" #name);                                                         \
        long long began = now();                                                                       \
        int code = call(a, b, c, d, e, f, g, h, i, j, k, l);                                           \
        nanoseconds += now() - began;                                                                  \
        return code;                                                                                   \
    }
/* mpi4py uses each large-count form that it finds. */
#ifdef LARGE_COUNTS
#define BOTH(name) TIMED(name) TIMED(name##_c)
#else
#define BOTH(name) TIMED(name)
#endif

BOTH(Send) BOTH(Recv) BOTH(Isend) BOTH(Irecv) BOTH(Issend) BOTH(Sendrecv)
TIMED(Probe) TIMED(Iprobe) TIMED(Start) TIMED(Startall)
TIMED(Wait) TIMED(Waitall) TIMED(Waitany) TIMED(Waitsome) TIMED(Test) TIMED(Testall)
TIMED(Barrier) BOTH(Bcast) BOTH(Reduce) BOTH(Allreduce) BOTH(Iallreduce) BOTH(Scan)
BOTH(Gather) BOTH(Gatherv) BOTH(Allgather) BOTH(Allgatherv) BOTH(Alltoall) BOTH(Alltoallv) BOTH(Alltoallw)

__attribute__((destructor)) static void report(void) {
    if (nanoseconds) dprintf(1, "\nin MPI %.6f\n", nanoseconds / 1e9);
}
