/* In a fault-tolerant job, the rank that the first argument names is killed inside a write: an aggregator's, or with a
 * second argument an atomic one. */
#include "file.h"

#include <signal.h>
#include <sys/syscall.h>

enum { COUNT = 1 << 18 };

static long values[COUNT];
static int victim;

ssize_t pwrite64(int fd, const void *data, size_t len, off64_t at) {
    if (rank == victim && is_data(fd)) raise(SIGKILL);
    return syscall(SYS_pwrite64, fd, data, len, at);
}

int main(int argc, char **argv) {
    begin();
    victim = atoi(argv[1]);
    MPI_File file = open_with("", MPI_MODE_RDWR | MPI_MODE_CREATE, "cb_config_list *:*");
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_File_set_errhandler(file, MPI_ERRORS_RETURN);
    /* A rank may learn of the death in any call that the victim has left. */
    int code = MPI_File_set_atomicity(file, argc > 2), agreed = 1;
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_LONG, 0, size * sizeof(long), &spaced), MPI_Type_commit(&spaced);
    if (!code) code = MPI_File_set_view(file, rank * sizeof(long), MPI_LONG, spaced, "native", MPI_INFO_NULL);
    if (!code && argc == 2) code = MPI_File_write_all(file, values, COUNT, MPI_LONG, MPI_STATUS_IGNORE);
    while (!code && argc > 2) code = MPI_File_write_at(file, 0, values, 100, MPI_LONG, MPI_STATUS_IGNORE);
    FAILS(MPIX_ERR_PROC_FAILED, code);
    FAILS(MPIX_ERR_PROC_FAILED, MPI_File_sync(file));
    /* The shared pointer outlives rank 0's failed close. */
    MPI_Offset position;
    int reads = victim > 0 && rank == 1;
    if (reads) MPI_File_read_shared(file, values, 8, MPI_LONG, MPI_STATUS_IGNORE);
    MPIX_Comm_agree(WORLD, &agreed);
    if (!reads) FAILS(MPIX_ERR_PROC_FAILED, MPI_File_close(&file));
    MPIX_Comm_agree(WORLD, &agreed);
    if (reads) CHECK(MPI_File_get_position_shared(file, &position) == MPI_SUCCESS && position >= 8);
    MPIX_Comm_agree(WORLD, &agreed);
    CHECK(rank != !victim || (unlink(path) == 0 && rmdir(folder) == 0));
    puts("has survived");
    return MPI_Finalize();
}
