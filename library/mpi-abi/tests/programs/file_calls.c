/* ranks: 1 2 3
 * What reaches the system: this program's own pread, pwrite and close count the calls, and fail or stall them. */
#include "file.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { COUNT = 1 << 18, MIB = 1 << 20 };

static long values[COUNT], all[3 * COUNT];
static MPI_Status status;
/* Calls and bytes, and the writes that do not begin at a multiple of 512 KiB. */
static _Atomic long reads, bytes_read, writes, bytes_written, unaligned;
/* Access from `limit` on fails with `cause`, and a call moves at most `most`. */
static _Atomic long limit = -1, most = -1;
static _Atomic int cause, close_fails, stalls;
static sem_t entered, released;

static int refuses(size_t *len, off_t at) {
    static _Atomic int calls;
    if (most > 0 && calls++ % 2) return errno = EINTR;
    if (most > 0 && *len > (size_t)most) *len = most;
    if (limit >= 0 && at >= limit) return errno = cause;
    if (limit >= 0 && at + (long)*len > limit) *len = limit - at;
    return 0;
}

ssize_t pread64(int fd, void *out, size_t len, off64_t at) {
    if (!is_data(fd)) return syscall(SYS_pread64, fd, out, len, at);
    if (refuses(&len, at)) return -1;
    reads++, bytes_read += len;
    return syscall(SYS_pread64, fd, out, len, at);
}

ssize_t pwrite64(int fd, const void *data, size_t len, off64_t at) {
    if (!is_data(fd)) return syscall(SYS_pwrite64, fd, data, len, at);
    if (stalls) stalls = 0, sem_post(&entered), sem_wait(&released);
    if (refuses(&len, at)) return -1;
    writes++, bytes_written += len, unaligned += at % (MIB / 2) != 0;
    return syscall(SYS_pwrite64, fd, data, len, at);
}

int close(int fd) {
    int fails = close_fails && is_data(fd), result = syscall(SYS_close, fd);
    if (fails) close_fails = 0, errno = EDQUOT, result = -1;
    return result;
}

/* The sum over the ranks, after which it counts from 0. */
static long total(_Atomic long *counter) {
    long sum = *counter;
    *counter = 0;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, WORLD);
    return sum;
}

static MPI_File new_file(const char *prefix, const char *hints) {
    make_file("", 0);
    MPI_File file = open_with(prefix, MPI_MODE_RDWR, hints);
    interleave(file, 0, MPI_LONG);
    for (long i = 0; i < COUNT; i++) values[i] = i * size + rank;
    reads = bytes_read = writes = bytes_written = unaligned = 0;
    return file;
}

static void check_file(long count) {
    CHECK(contents(all, sizeof all) >= count * sizeof(long));
    for (long i = 0; i < count; i++) CHECK(all[i] == i);
}

static void work(const char *prefix) {
    long len = sizeof values * size;
    MPI_File file = new_file(prefix, "");
    MPI_File_write_at_all(file, 0, values, COUNT, MPI_LONG, &status);
    CHECK(total(&writes) <= 2 * len / MIB && total(&bytes_written) == len && total(&unaligned) == 0 && total(&reads) == 0);
    MPI_File_read_at_all(file, 0, values, COUNT, MPI_LONG, &status);
    CHECK(total(&reads) <= 2 * len / MIB && total(&bytes_read) == len);
    MPI_File_read_at(file, 0, values, COUNT, MPI_LONG, &status);
    CHECK(reads <= 4 * len / MIB + 1 && values[COUNT - 1] == (COUNT - 1L) * size + rank);
    most = 100000;
    MPI_File_set_size(file, 0), MPI_File_write_at_all(file, 0, values, COUNT, MPI_LONG, &status);
    most = -1;
    MPI_File_close(&file), check_file(COUNT * size);
}

static int says(int code, const char *words) {
    char text[MPI_MAX_ERROR_STRING];
    int len;
    MPI_Error_string(code, text, &len);
    return strstr(text, words) && strstr(text, path);
}

/* Rank 0's data ends just before the failure, and that of the others goes on. */
static void failure(int form, int error, int class) {
    enum { FITS = 70001 };
    MPI_Request request;
    MPI_File file = new_file(form == 2 ? "nfs:" : "", "romio_ds_write disable");
    int count = rank == 0 && size > 1 ? FITS : COUNT, code;
    MPI_File_set_errhandler(file, MPI_ERRORS_RETURN);
    if (form == 3) MPI_File_write_at_all(file, 0, values, COUNT, MPI_LONG, &status);
    limit = FITS * sizeof(long) * size, cause = error;
    if (form == 0) code = MPI_File_write(file, values, count, MPI_LONG, &status);
    else if (form == 1) code = MPI_File_write_all(file, values, count, MPI_LONG, &status);
    else if (form == 2) MPI_File_iwrite_all(file, values, count, MPI_LONG, &request), code = MPI_Wait(&request, &status);
    else code = MPI_File_read_all(file, values, count, MPI_LONG, &status);
    limit = -1;
    CHECK(count_in(&status, MPI_LONG) == FITS);
    CHECK(count == FITS ? code == MPI_SUCCESS : class_of(code) == class && says(code, strerror(error)));
    CHECK(MPI_File_close(&file) == MPI_SUCCESS);
    check_file(FITS * size);
}

/* The kernel's own refusal, in the middle of runs that are written through a mapping. */
static void size_limit(void) {
    struct rlimit before, lowered;
    MPI_File file = new_file("", "");
    MPI_File_set_errhandler(file, MPI_ERRORS_RETURN);
    signal(SIGXFSZ, SIG_IGN), getrlimit(RLIMIT_FSIZE, &before);
    lowered = before, lowered.rlim_cur = 1000 * sizeof(long) * size, setrlimit(RLIMIT_FSIZE, &lowered);
    int code = MPI_File_write(file, values, COUNT, MPI_LONG, &status);
    setrlimit(RLIMIT_FSIZE, &before);
    CHECK(class_of(code) == MPI_ERR_IO && says(code, strerror(EFBIG)) && count_in(&status, MPI_LONG) == 1000);
    close_fails = rank == size - 1;
    code = MPI_File_close(&file);
    CHECK(class_of(code) == MPI_ERR_QUOTA && says(code, "cannot close") && file == MPI_FILE_NULL);
    check_file(1000 * size);
}

/* The write is reached while this thread is outside MPI, and a stall in it holds up neither that nor MPI. */
static void overlap(int is_collective) {
    MPI_Request request;
    int is_done;
    MPI_File file = new_file("", "cb_config_list *:*");
    stalls = 1;
    (is_collective ? MPI_File_iwrite_all : MPI_File_iwrite)(file, values, COUNT, MPI_LONG, &request);
    sem_wait(&entered);
    MPI_Barrier(WORLD), MPI_Test(&request, &is_done, &status);
    CHECK(!is_done);
    MPI_Barrier(WORLD), sem_post(&released), MPI_Wait(&request, &status);
    MPI_File_close(&file), check_file(COUNT * size);
}

static long peak_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

/* A list of this view's 10^8 runs would take over a gigabyte. */
static void long_view(void) {
    MPI_Datatype runs;
    MPI_Offset end;
    MPI_File file = new_file("", "");
    long before = peak_kib();
    MPI_Type_vector(100000000, 1, size + 1, MPI_LONG, &runs), MPI_Type_commit(&runs);
    MPI_File_set_view(file, rank * sizeof(long), MPI_LONG, runs, "native", MPI_INFO_NULL), MPI_Type_free(&runs);
    MPI_File_write_at_all(file, 100000000 - 5000, values, 5000, MPI_LONG, &status), MPI_File_sync(file);
    MPI_File_seek(file, 0, MPI_SEEK_END), MPI_File_get_position(file, &end);
    MPI_File_read_at_all(file, 100000000 - 5000, all, 5000, MPI_LONG, &status);
    CHECK(end >= 100000000 && !memcmp(all, values, 5000 * sizeof(long)) && peak_kib() - before < 16 << 10);
    MPI_File_close(&file);
}

int main(void) {
    begin();
    sem_init(&entered, 0, 0), sem_init(&released, 0, 0);
    work(""), work("lustre:"), long_view();
    failure(0, ENOSPC, MPI_ERR_NO_SPACE), failure(1, EDQUOT, MPI_ERR_QUOTA);
    failure(2, ENOSPC, MPI_ERR_NO_SPACE), failure(3, EIO, MPI_ERR_IO);
    size_limit(), overlap(0), overlap(1);
    return end();
}
