/* The C half of languages.f90. */
#include <mpi.h>

static int barriers;

int MPI_Barrier(MPI_Comm comm) {
    barriers++;
    return PMPI_Barrier(comm);
}

void exchange(const MPI_Fint *handle, const int *key, const MPI_Fint *ignored, int *wrong) {
    MPI_Comm comm = MPI_Comm_f2c(*handle);
    MPI_Aint *value;
    int found;
    MPI_Comm_get_attr(comm, *key, &value, &found);
    *wrong = !(comm == MPI_COMM_WORLD && found && *value == 42 && ignored == MPI_F_STATUS_IGNORE && barriers == 1);
    MPI_Comm_set_attr(comm, *key, (void *)17);
}
