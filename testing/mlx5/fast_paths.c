/* Requires that Twill uses the adapter's fast paths, and registers nothing in the steady state.
 * Run it on two or more ranks over the stand-in. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
enum { MIB = 1 << 20, ROUNDS = 10 };

static long (*count)(const char *);
static int rank, size, next, previous;
static char *out, *in, statics[2][MIB];
static MPI_Win window;
static MPI_Request requests[2];

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "rank %d: %s\n", rank, what);
    MPI_Abort(WORLD, 3);
}

static void shift(char *from, char *to, int bytes) {
    static char turn;
    from[0] = from[bytes - 1] = ++turn;
    MPI_Sendrecv(from, bytes, MPI_BYTE, next, 0, to, bytes, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
    require(to[0] == turn && to[bytes - 1] == turn, "a message is corrupted");
}

static void message_8(void) { shift(out, in, 8); }
static void message_128k(void) { shift(out, in, 128 << 10); }
static void message_1m(void) { shift(out, in, MIB); }
static void static_arrays(void) { shift(statics[0], statics[1], MIB); }

static void stack_arrays(void) {
    char arrays[2][256 << 10];
    shift(arrays[0], arrays[1], sizeof *arrays);
}

static void persistent(void) {
    MPI_Startall(2, requests);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

static void allreduce(void) { MPI_Allreduce(out, in, MIB / sizeof(int), MPI_INT, MPI_SUM, WORLD); }
static void allreduce_in_place(void) { MPI_Allreduce(MPI_IN_PLACE, in, MIB / sizeof(int), MPI_INT, MPI_SUM, WORLD); }
static void allreduce_48m(void) { MPI_Allreduce(MPI_IN_PLACE, in, 48 * MIB / sizeof(int), MPI_INT, MPI_BOR, WORLD); }
static void reduce(void) { MPI_Reduce(out, in, MIB / sizeof(int), MPI_INT, MPI_SUM, 0, WORLD); }
static void scan(void) { MPI_Scan(out, in, MIB / sizeof(int), MPI_INT, MPI_SUM, WORLD); }
static void bcast(void) { MPI_Bcast(in, MIB, MPI_BYTE, 0, WORLD); }
static void alltoall_in_place(void) { MPI_Alltoall(MPI_IN_PLACE, 0, MPI_BYTE, in, MIB, MPI_BYTE, WORLD); }

static void put(int bytes) {
    MPI_Put(out, bytes, MPI_BYTE, next, 0, bytes, MPI_BYTE, window);
    MPI_Win_flush(next, window);
}

static void put_8(void) { put(8); }
static void put_64k(void) { put(64 << 10); }

/* How much a count grows on all ranks in `rounds` of `work`, after `warm` rounds. */
static long growth(const char *name, void (*work)(void), int warm, int rounds) {
    for (int round = 0; round < warm; round++) work();
    MPI_Barrier(WORLD);
    long grown = -count(name);
    for (int round = 0; round < rounds; round++) work();
    MPI_Barrier(WORLD);
    grown += count(name);
    MPI_Allreduce(MPI_IN_PLACE, &grown, 1, MPI_LONG, MPI_SUM, WORLD);
    return grown;
}

static int failures;

static void registers_nothing(const char *name, void (*work)(void), int rounds) {
    double each = (double)growth("registrations", work, 3, rounds) / size / rounds;
    if (rank == 0) printf("%-24s %.2f registrations each\n", name, each);
    failures += each > 0.1;
}

/* Twill watches the mapping when the program wants it. Afterwards messages still arrive. */
static void use_userfaultfd(void) {
    char *pages = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(pages, 0, MIB);
    shift(pages, in, MIB);
    int own = (int)syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
    struct uffdio_api api = {.api = UFFD_API};
    struct uffdio_register wanted = {.range = {(unsigned long)pages, MIB}, .mode = UFFDIO_REGISTER_MODE_MISSING};
    require(own >= 0 && ioctl(own, UFFDIO_API, &api) == 0, "this machine does not allow userfaultfd");
    require(syscall(SYS_ioctl, own, UFFDIO_REGISTER, &wanted) == -1 && errno == EBUSY, "Twill did not watch");
    require(ioctl(own, UFFDIO_REGISTER, &wanted) == 0, "the program's userfaultfd was refused");
    /* Each round now registers, or else copies in many fragments. */
    char *usual = out;
    out = pages;
    require(growth("registrations", message_1m, 0, 2) + growth("wqes_send", message_1m, 0, 2) / 100 >= 2 * size,
            "a registration that is not watched was used");
    out = usual;
    require(ioctl(own, UFFDIO_UNREGISTER, &wanted.range) == 0, "the program's userfaultfd lost its range");
    close(own);
    munmap(pages, MIB);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    next = (rank + 1) % size, previous = (rank + size - 1) % size;
    count = (long (*)(const char *))dlsym(RTLD_DEFAULT, "mlx5_standin_count");
    require(count != NULL, "run this under testing/mlx5/with");
    out = calloc(MIB, 1), in = calloc(48 * MIB, 1);

    require(growth("qps", message_8, 0, 3) == 0, "a first message took a queue pair");
    registers_nothing("128 KiB message", message_128k, ROUNDS);
    registers_nothing("1 MiB message", message_1m, ROUNDS);
    registers_nothing("static arrays", static_arrays, ROUNDS);
    registers_nothing("arrays on the stack", stack_arrays, ROUNDS);
    MPI_Send_init(out, MIB, MPI_BYTE, next, 0, WORLD, &requests[0]);
    MPI_Recv_init(in, MIB, MPI_BYTE, previous, 0, WORLD, &requests[1]);
    registers_nothing("persistent requests", persistent, ROUNDS);
    registers_nothing("1 MiB allreduce", allreduce, ROUNDS);
    registers_nothing("the same in place", allreduce_in_place, ROUNDS);
    if (argc > 1) registers_nothing("48 MiB in place", allreduce_48m, 2);
    registers_nothing("1 MiB reduce", reduce, ROUNDS);
    registers_nothing("1 MiB scan", scan, ROUNDS);
    registers_nothing("1 MiB bcast", bcast, ROUNDS);
    registers_nothing("alltoall in place", alltoall_in_place, ROUNDS);
    MPI_Win_create(in, MIB, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    registers_nothing("64 KiB put", put_64k, ROUNDS);
    require(growth("wqes_inline", put_8, 1, ROUNDS) >= ROUNDS * size, "a short put is not inline");
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    use_userfaultfd();
    MPI_Alloc_mem(MIB, MPI_INFO_NULL, &out), MPI_Alloc_mem(MIB, MPI_INFO_NULL, &in);
    registers_nothing("MPI_Alloc_mem", message_1m, ROUNDS);
    require(failures == 0, "the steady state registers memory");

    require(growth("scattered_receives", message_8, 5, 100) >= 100 * size, "8 bytes do not come in their completion");
    require(count("thread_domain_qps") > 0 && count("relaxed_registrations") > 0, "no thread domain, or no relaxed ordering");
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
    return MPI_Finalize();
}
