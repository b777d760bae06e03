/* The Fortran procedures, called as each compiler would, so that no compiler is needed. ranks: 1 2 3 */
#include "check.h"

extern int mpipriv1_[];
#define FORTRAN_IN_PLACE &mpipriv1_[1]

typedef intptr_t Descriptor[12];

void mpi_init_(int *ierror);
void mpi_allreduce_(void *, void *, int *count, int *type, int *op, int *comm, int *ierror);
void mpi_iallreduce_f08ts_(Descriptor, Descriptor, int *count, int *type, int *op, int *comm, int *request, int *ierror);
void mpi_irecv_f08ts_(Descriptor, int *count, int *type, int *from, int *tag, int *comm, int *request, int *ierror);
void mpi_waitany_(int *count, int *requests, int *index, int *status, int *ierror);
void mpi_comm_set_name_(int *comm, const char *name, int *ierror, size_t length);
void mpi_comm_get_name_f08_(int *comm, char *name, int *result, int *ierror, size_t length);

enum { GNU, LLVM, INTEL, COMPILERS };

/* array(1:5:2, 4:1:-3) of an integer array(6, 4). */
static void describe(Descriptor descriptor, int compiler, int array[4][6]) {
    intptr_t base = (intptr_t)array[3], rank = (intptr_t)2 << 32, type = (intptr_t)1 << 40;
    Descriptor all[] = {
        [GNU] = {base, 16, 4, type | rank, 4, 2, 1, 3, -18, 1, 2},
        [LLVM] = {base, 4, type | rank | 20180515, 1, 3, 8, 1, 2, -72},
        [INTEL] = {base, 4, 0, 1, 2, 0, 3, 8, 1, 2, -72, 1},
    };
    memcpy(descriptor, all[compiler], sizeof(Descriptor));
}

static int complete(int request) {
    int requests[] = {MPI_Request_c2f(MPI_REQUEST_NULL), request}, index = 0, ierror = -1;
    mpi_waitany_(&(int){2}, requests, &index, MPI_F_STATUS_IGNORE, &ierror);
    return ierror == MPI_SUCCESS && index == 2 && requests[1] == requests[0];
}

/* The bounds that MPI 3 removed, with the handles that MPICH and Twill's Fortran give them. */
static void markers(void) {
    MPI_Datatype types[] = {MPI_Type_f2c(0x4c000010), MPI_INT, MPI_Type_f2c(0x4c000011)}, made;
    for (int first = 0; first < 2; first++) {
        MPI_Aint places[] = {-8, 4, 21}, lower, extent;
        MPI_Type_create_struct(3 - first, (int[]){1, 1, 1}, places + first, types + first, &made);
        MPI_Type_get_extent(made, &lower, &extent);
        CHECK(lower == places[first] && lower + extent == 21);
        MPI_Type_free(&made);
    }
}

int main(void) {
    int ierror = -1;
    mpi_init_(&ierror);
    CHECK(ierror == MPI_SUCCESS);
    int world = MPI_Comm_c2f(WORLD), integer = MPI_Type_c2f(MPI_INTEGER), sum = MPI_Op_c2f(MPI_SUM);
    int rank = rank_in(WORLD), size = size_of(WORLD), total = 1, request, length;
    mpi_allreduce_(FORTRAN_IN_PLACE, &total, &(int){1}, &integer, &sum, &world, &ierror);
    CHECK(total == size);

    for (int compiler = 0; compiler < COMPILERS; compiler++) {
        int got[4][6] = {0}, sums[4][6] = {0}, expected[4][6] = {[3] = {1, 0, 2, 0, 3}, [0] = {4, 0, 5}};
        Descriptor first, second;
        describe(first, compiler, got);
        describe(second, compiler, sums);
        mpi_irecv_f08ts_(first, &(int){5}, &integer, &rank, &(int){0}, &world, &request, NULL);
        MPI_Send((int[]){1, 2, 3, 4, 5}, 5, MPI_INTEGER, rank, 0, WORLD);
        CHECK(complete(request) && !memcmp(got, expected, sizeof got));
        mpi_iallreduce_f08ts_(first, second, &(int){6}, &integer, &sum, &world, &request, NULL);
        CHECK(complete(request));
        for (int i = 0; i < 24; i++) CHECK(sums[i / 6][i % 6] == size * expected[i / 6][i % 6]);
    }

    char name[] = "xxxxxxx";
    mpi_comm_set_name_(&world, "a b  unread", &ierror, 5);
    mpi_comm_get_name_f08_(&world, name, &length, NULL, 6);
    CHECK(length == 3 && !strcmp(name, "a b   x"));

    int yes = -1, no = -1, is_set = 0;
    MPI_Abi_get_fortran_booleans(sizeof yes, &yes, &no, &is_set);
    CHECK(is_set && yes == 1 && no == 0);
    markers();
    return MPI_Finalize();
}
