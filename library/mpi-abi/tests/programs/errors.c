/* ranks: 1 */
/* Bad arguments give their class and a message with the value, at the right handler. */
#include "check.h"

static int calls, last_code, value;
static MPI_Comm last_comm;

static void record(MPI_Comm *comm, int *code, ...) { calls++, last_comm = *comm, last_code = *code; }

static int says(int code, const char *part) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Error_string(code, text, &length);
    return length == (int)strlen(text) && strstr(text, part);
}

static void arguments(void) {
    MPI_Request request;
    MPI_File file;
    FAILS(MPI_ERR_COUNT, MPI_Send(&value, -1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_COUNT, MPI_Send_c(&value, 1LL << 62, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_BUFFER, MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_BUFFER, MPI_Send(MPI_IN_PLACE, 1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_BUFFER, MPI_Bsend(&value, 1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_TYPE, MPI_Send(&value, 1, MPI_DATATYPE_NULL, 0, 0, WORLD));
    FAILS(MPI_ERR_RANK, MPI_Send(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD));
    FAILS(MPI_ERR_RANK, MPI_Irecv(&value, 1, MPI_INT, 1, 0, WORLD, &request));
    for (int rank = -5; rank < 0; rank++)
        if (rank != MPI_ANY_SOURCE && rank != MPI_PROC_NULL)
            FAILS(MPI_ERR_RANK, MPI_Recv(&value, 1, MPI_INT, rank, 0, WORLD, MPI_STATUS_IGNORE));
    for (int tag = -5; tag < 0; tag++)
        if (tag != MPI_ANY_TAG) FAILS(MPI_ERR_TAG, MPI_Probe(0, tag, WORLD, MPI_STATUS_IGNORE));
    FAILS(MPI_ERR_TAG, MPI_Send(&value, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD));
    FAILS(MPI_ERR_COMM, MPI_Barrier(MPI_COMM_NULL));
    FAILS(MPI_ERR_ROOT, MPI_Bcast(&value, 1, MPI_INT, 1, WORLD));
    FAILS(MPI_ERR_OP, MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_FLOAT, MPI_BAND, WORLD));
    FAILS(MPI_ERR_OP, MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_OP_NULL, WORLD));
    FAILS(MPI_ERR_ARG, MPI_Comm_rank(WORLD, NULL));
    FAILS(MPI_ERR_ARG, MPI_Waitall(1, NULL, MPI_STATUSES_IGNORE));
    FAILS(MPI_ERR_BASE, MPI_Free_mem(&value));
    FAILS(MPI_ERR_OTHER, MPI_Init(NULL, NULL));
    FAILS(MPI_ERR_NO_SUCH_FILE, MPI_File_open(WORLD, "x", MPI_MODE_RDONLY, MPI_INFO_NULL, &file));
    CHECK(says(MPI_Send(&value, 1, MPI_INT, 4711, 0, WORLD), "4711"));
}

/* A handle is refused after it is freed, also once another object has its slot. */
static void stale_handles(void) {
    MPI_Comm comm, stale, world = WORLD;
    MPI_Comm_dup(WORLD, &comm);
    stale = comm;
    MPI_Comm_free(&comm);
    MPI_Comm_dup(WORLD, &comm);
    FAILS(MPI_ERR_COMM, MPI_Comm_size(stale, &value));
    FAILS(MPI_ERR_COMM, MPI_Comm_free(&stale));
    FAILS(MPI_ERR_COMM, MPI_Comm_free(&world));
    FAILS(MPI_ERR_GROUP, MPI_Group_size((MPI_Group)comm, &value));
    FAILS(MPI_ERR_COMM, MPI_Comm_size((MPI_Comm)0, &value));
    FAILS(MPI_ERR_TYPE, MPI_Type_size((MPI_Datatype)0, &value));
    MPI_Comm_free(&comm);

    MPI_Request request, again, unset = (MPI_Request)0;
    MPI_Irecv(&value, 1, MPI_INT, 0, 0, WORLD, &request);
    again = request;
    FAILS(MPI_ERR_REQUEST, MPI_Start(&request));
    MPI_Send(&calls, 1, MPI_INT, 0, 0, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    FAILS(MPI_ERR_REQUEST, MPI_Wait(&again, MPI_STATUS_IGNORE));
    FAILS(MPI_ERR_REQUEST, MPI_Wait(&unset, MPI_STATUS_IGNORE));
    FAILS(MPI_ERR_REQUEST, MPI_Request_free(&request));
}

static void handlers(void) {
    MPI_Comm parent, child;
    MPI_Errhandler handler, kept, inherited;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &parent);
    MPI_Comm_create_errhandler(record, &handler);
    MPI_Comm_set_errhandler(parent, kept = handler);
    MPI_Errhandler_free(&handler);
    MPI_Comm_split(parent, 0, 0, &child);
    MPI_Comm_free(&parent);
    MPI_Comm_get_errhandler(child, &inherited);
    CHECK(handler == MPI_ERRHANDLER_NULL && inherited == kept);
    MPI_Errhandler_free(&inherited);
    FAILS(MPI_ERR_ERRHANDLER, MPI_Errhandler_free(&kept));

    MPI_Irecv(&value, 0, MPI_INT, 0, 0, child, &request);
    MPI_Send(&calls, 1, MPI_INT, 0, 0, child);
    FAILS(MPI_ERR_TRUNCATE, MPI_Wait(&request, MPI_STATUS_IGNORE));
    CHECK(calls == 1 && last_comm == child && class_of(last_code) == MPI_ERR_TRUNCATE);

    int class, code, *last, found;
    MPI_Add_error_class(&class);
    MPI_Add_error_code(class, &code);
    MPI_Add_error_string(code, "out of yarn");
    MPI_Comm_get_attr(WORLD, MPI_LASTUSEDCODE, &last, &found);
    CHECK(found && *last >= class && class > MPI_ERR_LASTCODE);
    CHECK(MPI_Comm_call_errhandler(child, code) == MPI_SUCCESS);
    CHECK(last_code == code && class_of(code) == class && says(code, "out of yarn"));
    FAILS(MPI_ERR_ARG, MPI_Remove_error_class(class));
    CHECK(!MPI_Remove_error_string(code) && !MPI_Remove_error_code(code) && !MPI_Remove_error_class(class));
    MPI_Comm_free(&child);
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    arguments();
    stale_handles();
    handlers();
    return MPI_Finalize();
}
