/* ranks: 2 */
/* Start and end, info objects, attributes, names, memory, conversions and profiling. */
#include <stdint.h>

#include <time.h>

#include "check.h"

static int flag, length, barriers;
static char text[MPI_MAX_LIBRARY_VERSION_STRING], deleted[16];

int MPI_Barrier(MPI_Comm comm) { return barriers++, PMPI_Barrier(comm); }

static void info_objects(void) {
    MPI_Info info, copy;
    MPI_Info_create(&info);
    MPI_Info_set(info, "weave", "plain");
    MPI_Info_set(info, "yarn", "wool");
    MPI_Info_set(info, "weave", "herringbone");
    MPI_Info_dup(info, &copy);
    MPI_Info_free(&info);
    length = 8;
    MPI_Info_get_string(copy, "weave", &length, text, &flag);
    CHECK(flag && length == 12 && !strcmp(text, "herring"));
    MPI_Info_delete(copy, "weave");
    MPI_Info_get(copy, "weave", 8, text, &flag);
    MPI_Info_get_nkeys(copy, &length);
    MPI_Info_get_nthkey(copy, 0, text);
    CHECK(!flag && length == 1 && !strcmp(text, "yarn") && info == MPI_INFO_NULL);
    CHECK(MPI_Info_fromint(MPI_Info_toint(copy)) == copy && MPI_Info_f2c(MPI_Info_c2f(copy)) == copy);
    MPI_Info_free(&copy);
}

static int next_letter(MPI_Comm comm, int key, void *state, void *value, void *copy, int *keep) {
    (void)key, (void)state;
    CHECK(comm == WORLD);
    *(char **)copy = (char *)value + 1;
    return *keep = 1, MPI_SUCCESS;
}

static int log_letter(MPI_Comm comm, int key, void *value, void *log) {
    (void)key;
    CHECK(size_of(comm) > 0);
    return strncat(log, value, 1), MPI_SUCCESS;
}

static void attributes(void) {
    int keys[3], *bound;
    MPI_Comm copy;
    MPI_Comm_create_keyval(next_letter, log_letter, keys, deleted);
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, log_letter, keys + 1, deleted);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, log_letter, keys + 2, deleted);
    MPI_Comm_set_attr(WORLD, keys[0], "ab");
    MPI_Comm_set_attr(WORLD, keys[1], "c");
    MPI_Comm_set_attr(WORLD, keys[2], "d");
    MPI_Comm_set_attr(MPI_COMM_SELF, keys[2], "s");
    MPI_Comm_dup(WORLD, &copy);
    MPI_Comm_delete_attr(WORLD, keys[2]);
    for (int i = 0; i < 3; i++) MPI_Comm_free_keyval(keys + i);
    MPI_Comm_get_attr(copy, MPI_TAG_UB, &bound, &flag);
    CHECK(flag && *bound >= 32767 && keys[0] == MPI_KEYVAL_INVALID);
    MPI_Sendrecv(NULL, 0, MPI_INT, 0, *bound, NULL, 0, MPI_INT, 0, *bound, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    MPI_Comm_set_name(copy, "loom");
    MPI_Comm_get_name(copy, text, &length);
    CHECK(length == 4 && !strcmp(text, "loom"));
    MPI_Comm_free(&copy);
    CHECK(!strcmp(deleted, "dcb"));
}

static int count_deletion(MPI_Comm comm, int key, void *value, void *count) {
    (void)comm, (void)key, (void)value;
    return ++*(int *)count, MPI_SUCCESS;
}

/* MPI_Comm_idup copies attributes in the call, and MPI_Comm_free deletes them in the call. */
static void attributes_beside_pending_operations(void) {
    int key, deletions = 0;
    char *value;
    MPI_Comm copy;
    MPI_Request request;
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, count_deletion, &key, &deletions);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, "before");
    MPI_Comm_idup(MPI_COMM_SELF, &copy, &request);
    MPI_Comm_delete_attr(MPI_COMM_SELF, key);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(!MPI_Comm_get_attr(copy, key, &value, &flag) && flag && !strcmp(value, "before"));
    CHECK(!MPI_Comm_get_name(copy, text, &length) && length == 0);
    CHECK(!MPI_Comm_get_name(MPI_COMM_SELF, text, &length) && !strcmp(text, "MPI_COMM_SELF"));
    MPI_Recv_init(NULL, 0, MPI_INT, 0, 0, copy, &request);
    MPI_Start(&request);
    MPI_Comm_free(&copy);
    CHECK(deletions == 2);
    MPI_Cancel(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Request_free(&request);
    MPI_Comm_free_keyval(&key);
    CHECK(deletions == 2);
}

static void memory(void) {
    char *block;
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "mpi_minimum_memory_alignment", "65536");
    MPI_Alloc_mem(100, info, &block);
    CHECK((uintptr_t)memset(block, 1, 100) % 65536 == 0);
    MPI_Free_mem(block);
    MPI_Info_free(&info);
}

static double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(void) {
    double began = monotonic();
    int level, major, minor;
    MPI_Initialized(&flag);
    MPI_Get_library_version(text, &length);
    CHECK(!flag && !strncmp(text, "Twill", 5));
    MPI_Abi_get_version(&major, &minor);
    CHECK(major == (sizeof(MPI_Comm) == sizeof(int) ? -1 : 1));
    info_objects();

    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &level);
    MPI_Query_thread(&major);
    MPI_Is_thread_main(&flag);
    CHECK(level == MPI_THREAD_FUNNELED && major == level && flag);
    MPI_Comm_get_name(WORLD, text, &length);
    CHECK(!strcmp(text, "MPI_COMM_WORLD"));
    MPI_Info_get(MPI_INFO_ENV, "maxprocs", 8, text, &flag);
    CHECK(flag && atoi(text) == size_of(WORLD));
    double start = MPI_Wtime();
    /* It counts from this process's start of MPI, and so is no global clock. */
    CHECK(start > 0 && start <= monotonic() - began);
    int *is_global;
    MPI_Comm_get_attr(WORLD, MPI_WTIME_IS_GLOBAL, &is_global, &flag);
    CHECK(flag && !*is_global);
    usleep(2000);
    CHECK(MPI_Wtime() - start >= 0.002 && MPI_Wtick() > 0);
    attributes();
    attributes_beside_pending_operations();
    memory();
    MPI_Barrier(WORLD);

    MPI_Finalize();
    MPI_Finalized(&flag);
    CHECK(flag && barriers == 1 && !strcmp(deleted, "dcbsca"));
    MPI_Initialized(&flag);
    return !flag;
}
