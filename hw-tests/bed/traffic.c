/* Traffic for the Soft-RoCE test bed, for any MPI library.
 *
 *   traffic integrity        every pair exchanges checked messages of many sizes
 *   traffic flood COUNT      every rank sends COUNT small messages to rank 0, which starts late
 *   traffic pingpong COUNT   the first and last ranks exchange COUNT small messages each way
 *       either, then COMMAND   after a warm-up, and rank 0 runs COMMAND before and after
 *   traffic allreduce COUNT  that many checked sums of 16 KiB
 *   traffic cut COMMAND      rank 0 runs COMMAND, and then all pass a token forever
 *   traffic waves COUNT COMMAND   two ranks exchange COUNT bursts of checked messages. Halfway through each but
 *                            the last, rank 0 runs COMMAND with $wave set
 *   traffic turns SLOT SLOTS ROUNDS   times small messages in one of SLOTS turns, and sleeps in the others
 *   traffic counted COUNT    rank 0 calls counted_send and counted_receive, for callgrind
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static int rank, size;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "rank %d: %s\n", rank, what);
    MPI_Abort(WORLD, 3);
}

static unsigned char byte_at(int sender, int length, int offset) {
    return (unsigned char)((offset + 7 * sender + length) % 251);
}

static void integrity(void) {
    static const int lengths[] = {0, 8, 188, 189, 4096, 8192, 8193, 65535, 65536, (1 << 20) + 3};
    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        int length = lengths[i];
        unsigned char *out = malloc(length + 1), *in = malloc(length + 1);
        require(out && in, "out of memory");
        for (int at = 0; at < length; at++) out[at] = byte_at(rank, length, at);
        for (int step = 1; step < size; step++) {
            int to = (rank + step) % size, from = (rank + size - step) % size;
            memset(in, 0xff, length);
            MPI_Sendrecv(out, length, MPI_BYTE, to, 0, in, length, MPI_BYTE, from, 0, WORLD,
                         MPI_STATUS_IGNORE);
            for (int at = 0; at < length; at++)
                require(in[at] == byte_at(from, length, at), "a message is corrupted");
        }
        free(out);
        free(in);
    }
}

static void send_word(long word, int to) { MPI_Send(&word, 1, MPI_LONG, to, 0, WORLD); }

static long receive_word(int from) {
    long word;
    MPI_Recv(&word, 1, MPI_LONG, from, 0, WORLD, MPI_STATUS_IGNORE);
    return word;
}

static void flood(int count) {
    MPI_Barrier(WORLD);
    if (rank == 0) sleep(1);
    for (int i = 0; i < count; i++) {
        if (rank > 0) send_word(i, 0);
        for (int from = 1; rank == 0 && from < size; from++)
            require(receive_word(from) == i, "a message is lost or out of order");
    }
}

static void pingpong(int count) {
    for (int i = 0; i < count; i++) {
        if (rank == size - 1) send_word(receive_word(0), 0);
        if (rank != 0) continue;
        send_word(i, size - 1);
        require(receive_word(size - 1) == i, "the echo differs");
    }
}

static void allreduce(int count) {
    enum { TERMS = 2048 };
    static long terms[TERMS], sums[TERMS];
    for (int i = 0; i < count; i++) {
        for (int at = 0; at < TERMS; at++) terms[at] = (long)(i + at) * (rank + 1);
        MPI_Allreduce(terms, sums, TERMS, MPI_LONG, MPI_SUM, WORLD);
        for (int at = 0; at < TERMS; at++)
            require(sums[at] == (long)(i + at) * size * (size + 1) / 2, "a sum is wrong");
    }
}

static void run_between_barriers(const char *command) {
    MPI_Barrier(WORLD);
    if (rank == 0) require(system(command) == 0, "the command failed");
    MPI_Barrier(WORLD);
}

static void measure(void (*pattern)(int), int count, const char *command) {
    if (command) pattern(200), run_between_barriers(command);
    pattern(count);
    if (command) run_between_barriers(command);
}

static void cut(const char *command) {
    pingpong(1);
    MPI_Barrier(WORLD);
    if (rank == 0) require(system(command) == 0, "the command failed");
    for (;;) pingpong(1);
}

/* One tag serves all, so a message that is lost, repeated or overtaken shows. */
static void waves(int count, const char *command) {
    enum { BURST = 100, LONGEST = 100000 };
    static unsigned char out[BURST][LONGEST], in[BURST][LONGEST];
    MPI_Request requests[2 * BURST];
    MPI_Status statuses[2 * BURST];
    for (int wave = 0; wave < count; wave++) {
        int lengths[BURST], peer = 1 - rank;
        for (int i = 0; i < BURST; i++) {
            lengths[i] = i % 50 == 49 ? LONGEST : i % 10 == 9 ? 5000 + i : 8 + i;
            for (int at = 0; at < lengths[i]; at++) out[i][at] = byte_at(rank, wave * BURST + i, at);
            MPI_Irecv(in[i], LONGEST, MPI_BYTE, peer, 0, WORLD, &requests[i]);
            MPI_Isend(out[i], lengths[i], MPI_BYTE, peer, 0, WORLD, &requests[BURST + i]);
            if (rank == 0 && i == BURST / 2 && wave < count - 1) {
                char line[4096];
                snprintf(line, sizeof line, "wave=%d; %s", wave, command);
                require(system(line) == 0, "the command failed");
            }
        }
        MPI_Waitall(2 * BURST, requests, statuses);
        for (int i = 0, length; i < BURST; i++) {
            MPI_Get_count(&statuses[i], MPI_BYTE, &length);
            require(length == lengths[i], "a message is lost or out of order");
            for (int at = 0; at < length; at++)
                require(in[i][at] == byte_at(peer, wave * BURST + i, at), "a message is corrupted");
        }
    }
}

static long microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* Jobs whose first ranks share a clock take turns by it, so that all see the same noise. For each
 * turn, prints the mean half round trip. */
static void turns(int slot, int slots, int rounds) {
    enum { TURN = 500000, WORK = 350000 };
    long cycle = (long)slots * TURN;
    for (int round = 0; round < rounds; round++) {
        long pause = cycle - (microseconds() + cycle - (long)slot * TURN) % cycle;
        MPI_Bcast(&pause, 1, MPI_LONG, 0, WORLD);
        usleep(pause);
        pingpong(5);
        long began = microseconds(), trips = 0;
        for (long more = 1; more; trips++) {
            if (rank == 0) send_word(microseconds() - began < WORK, 1);
            more = receive_word(1 - rank);
            if (rank == 1) send_word(more, 0);
        }
        if (rank == 0) printf("%ld %ld\n", began / cycle, (microseconds() - began) / trips / 2);
    }
}

__attribute__((noinline)) void counted_send(long *word) {
    MPI_Send(word, 1, MPI_LONG, 1, 0, WORLD);
}

__attribute__((noinline)) void counted_receive(long *word) {
    MPI_Recv(word, 1, MPI_LONG, 1, 0, WORLD, MPI_STATUS_IGNORE);
}

static void counted(int count) {
    pingpong(300);
    for (long i = 0, word = 0; i < count; i++) {
        if (rank == 1) send_word(receive_word(0), 0);
        if (rank != 0) continue;
        counted_send(&word);
        /* The answer arrives meanwhile, so that no waiting is counted. */
        usleep(20000);
        counted_receive(&word);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    const char *mode = argc > 1 ? argv[1] : "", *argument = argc > 2 ? argv[2] : "0";
    if (!strcmp(mode, "integrity")) integrity();
    else if (!strcmp(mode, "flood")) measure(flood, atoi(argument), argc > 3 ? argv[3] : NULL);
    else if (!strcmp(mode, "pingpong")) measure(pingpong, atoi(argument), argc > 3 ? argv[3] : NULL);
    else if (!strcmp(mode, "allreduce")) allreduce(atoi(argument));
    else if (!strcmp(mode, "cut")) cut(argument);
    else if (!strcmp(mode, "waves") && argc == 4 && size == 2) waves(atoi(argument), argv[3]);
    else if (!strcmp(mode, "counted")) counted(atoi(argument));
    else if (!strcmp(mode, "turns") && argc == 5) turns(atoi(argument), atoi(argv[3]), atoi(argv[4]));
    else require(0, "expected integrity, flood, pingpong, allreduce, cut, waves, turns or counted");
    MPI_Finalize();
    return 0;
}
