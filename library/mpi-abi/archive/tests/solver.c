/* A library that a Rust program calls. Like PETSc, it initializes MPI only if nobody has. */
#include <mpi.h>

static int deleted;

static int count_deletion(MPI_Comm comm, int key, void *value, void *state) { return deleted++, MPI_SUCCESS; }

/* Sums what the program has sent it from the rank before, and makes a communicator in the opposite order. */
int solve(MPI_Comm comm, MPI_Comm *reversed) {
    int is_initialized, rank, key, value;
    MPI_Initialized(&is_initialized);
    if (!is_initialized) return -1;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, count_deletion, &key, 0), MPI_Comm_set_attr(MPI_COMM_SELF, key, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_split(comm, 0, -rank, reversed);
    MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 7, comm, MPI_STATUS_IGNORE);
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, comm);
    return value;
}

int deletions(void) { return deleted; }
