/* ranks: 1 2 5
 * Modes, sizes, hints, pointers, atomic mode, representations and error handlers of files. */
#include "file.h"

#include <stdint.h>

#define NEW (MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_DELETE_ON_CLOSE)

static MPI_Status status;
static MPI_Offset offset;
static MPI_Request request;

static int has_hint(MPI_File file, const char *key, const char *wanted) {
    char value[400];
    int len = sizeof value, is_set;
    MPI_Info info;
    MPI_File_get_info(file, &info), MPI_Info_get_string(info, key, &len, value, &is_set), MPI_Info_free(&info);
    return wanted ? is_set && !strcmp(value, wanted) : !is_set;
}

static void opening(void) {
    MPI_File file;
    MPI_Group group;
    struct stat facts;
    int mode, members;
    FAILS(MPI_ERR_NO_SUCH_FILE, MPI_File_open(WORLD, path, MPI_MODE_RDWR, MPI_INFO_NULL, &file));
    CHECK(file == MPI_FILE_NULL);
    FAILS(MPI_ERR_BAD_FILE, MPI_File_open(WORLD, folder, MPI_MODE_RDONLY, MPI_INFO_NULL, &file));
    FAILS(MPI_ERR_AMODE, MPI_File_open(WORLD, path, MPI_MODE_CREATE, MPI_INFO_NULL, &file));
    FAILS(MPI_ERR_AMODE, MPI_File_open(WORLD, path, rank ? NEW : MPI_MODE_RDONLY | MPI_MODE_CREATE, MPI_INFO_NULL, &file));
    if (size > 1) FAILS(MPI_ERR_NOT_SAME, MPI_File_open(WORLD, path, rank ? NEW : MPI_MODE_RDWR, MPI_INFO_NULL, &file));
    file = open_with("ufs:", NEW | MPI_MODE_EXCL, "file_perm 0600 cb_nodes 1 cb_buffer_size x romio_cb_write Enable unknown 1");
    CHECK(stat(path, &facts) == 0 && (facts.st_mode & 0777) == 0600);
    CHECK(has_hint(file, "cb_nodes", "1") && has_hint(file, "romio_cb_write", "enable") && has_hint(file, "unknown", NULL));
    CHECK(!has_hint(file, "cb_buffer_size", "x") && has_hint(file, "romio_cb_read", "automatic"));
    MPI_File other;
    FAILS(MPI_ERR_FILE_EXISTS, MPI_File_open(WORLD, path, NEW | MPI_MODE_EXCL, MPI_INFO_NULL, &other));
    MPI_File_get_amode(file, &mode), MPI_File_get_group(file, &group), MPI_Group_size(group, &members), MPI_Group_free(&group);
    CHECK(mode == (NEW | MPI_MODE_EXCL) && members == size && MPI_File_f2c(MPI_File_c2f(file)) == file);
    MPI_File_preallocate(file, 9000), MPI_File_get_size(file, &offset);
    CHECK(offset == 9000);
    MPI_File_set_size(file, 10), MPI_File_preallocate(file, 5), MPI_File_get_size(file, &offset);
    CHECK(offset == 10);
    MPI_File_close(&file);
    CHECK(file == MPI_FILE_NULL && access(path, F_OK) != 0);
    FAILS(MPI_ERR_NO_SUCH_FILE, MPI_File_delete(path, MPI_INFO_NULL));
}

static void pointers(void) {
    int ints[8] = {0}, got[8];
    make_file(ints, 3 * sizeof *ints);
    MPI_File file = open_with("", NEW | MPI_MODE_APPEND, "");
    MPI_File_get_position(file, &offset);
    CHECK(offset == 12);
    MPI_File_get_position_shared(file, &offset);
    CHECK(offset == 12);
    /* Past 4 GiB. The file is sparse. */
    MPI_Offset far = 5LL << 30;
    interleave(file, far, MPI_INT);
    for (int i = 0; i < 8; i++) ints[i] = i * size + rank;
    MPI_File_iwrite_all(file, ints, 3, MPI_INT, &request), MPI_File_get_position(file, &offset);
    CHECK(offset == 3);
    MPI_File_write_all(file, ints + 3, 5, MPI_INT, &status), MPI_Wait(&request, &status), MPI_File_sync(file);
    MPI_File_seek(file, -2, MPI_SEEK_END), MPI_File_seek(file, -1, MPI_SEEK_CUR), MPI_File_get_position(file, &offset);
    CHECK(offset == 5);
    MPI_File_get_byte_offset(file, offset, &offset);
    CHECK(offset == far + 4 * ints[5]);
    MPI_File_read(file, got, 8, MPI_INT, &status), MPI_File_get_position(file, &offset);
    CHECK(count_in(&status, MPI_INT) == 3 && got[2] == ints[7] && offset == 8);
    /* A nonblocking call has moved the pointer for good, however much it finds. */
    MPI_File_iread(file, got, 2, MPI_INT, &request), MPI_Wait(&request, &status), MPI_File_get_position(file, &offset);
    CHECK(count_in(&status, MPI_INT) == 0 && offset == 10);
    MPI_File_close(&file);
}

static void overlapping_views(void) {
    int ints[4] = {1, 2, 3, 4}, got[9], places[] = {0, 0};
    MPI_Datatype twice, short_extent;
    make_file(ints, sizeof ints);
    MPI_File file = open_with("", MPI_MODE_RDONLY, "");
    MPI_Type_create_indexed_block(2, 1, places, MPI_INT, &twice), MPI_Type_commit(&twice);
    MPI_File_set_view(file, 0, MPI_INT, rank % 2 ? MPI_INT : twice, "native", MPI_INFO_NULL), MPI_Type_free(&twice);
    MPI_File_read_at_all(file, 0, got, 9, MPI_INT, &status), MPI_File_seek(file, 0, MPI_SEEK_END), MPI_File_get_position(file, &offset);
    CHECK(offset == (rank % 2 ? 4 : 8) && count_in(&status, MPI_INT) == offset && got[offset - 1] == 4 && got[1] == 1 + rank % 2);
    MPI_File_close(&file), file = open_with("", NEW, "");
    MPI_Type_create_resized(MPI_INT, 0, 2, &short_extent), MPI_Type_commit(&short_extent);
    MPI_File_set_view(file, 0, MPI_INT, short_extent, "native", MPI_INFO_NULL), MPI_Type_free(&short_extent);
    MPI_File_set_errhandler(file, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_IO, MPI_File_write(file, ints, 2, MPI_INT, &status));
    MPI_File_close(&file);
}

static void shared_pointer(void) {
    enum { EACH = 50 };
    int all[5 * (EACH + 5)], seen[5] = {0}, mine[5], before = rank * (rank - 1) / 2, ordered = size * (size - 1) / 2;
    MPI_File file = open_with("", MPI_MODE_WRONLY | MPI_MODE_CREATE | MPI_MODE_SEQUENTIAL, "");
    for (int i = 0; i < EACH; i++) {
        int value = i * size + rank;
        if (i % 2) MPI_File_write_shared(file, &value, 1, MPI_INT, &status);
        else MPI_File_iwrite_shared(file, &value, 1, MPI_INT, &request), MPI_Wait(&request, &status);
    }
    MPI_File_set_view(file, MPI_DISPLACEMENT_CURRENT, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    for (int i = 0; i < rank; i++) mine[i] = before + i;
    MPI_File_write_ordered_begin(file, mine, rank, MPI_INT), MPI_File_write_ordered_end(file, mine, &status);
    MPI_File_set_errhandler(file, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_UNSUPPORTED_OPERATION, MPI_File_write(file, mine, 1, MPI_INT, &status));
    FAILS(MPI_ERR_ARG, MPI_File_set_view(file, rank ? MPI_DISPLACEMENT_CURRENT : -7, MPI_INT, MPI_INT, "native", MPI_INFO_NULL));
    FAILS(MPI_ERR_ACCESS, MPI_File_read_shared(file, mine, 1, MPI_INT, &status));
    MPI_File_close(&file);
    CHECK(contents(all, sizeof all) == (size * EACH + ordered) * sizeof(int));
    for (int i = 0; i < size * EACH; i++) CHECK(all[i] / size == seen[all[i] % size]++);

    file = open_with("", MPI_MODE_RDONLY | MPI_MODE_DELETE_ON_CLOSE, "");
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    MPI_File_seek_shared(file, -ordered - 1, MPI_SEEK_END), MPI_File_seek_shared(file, 1, MPI_SEEK_CUR);
    MPI_File_read_ordered(file, all, rank, MPI_INT, &status), MPI_File_get_position_shared(file, &offset);
    CHECK(!memcmp(all, mine, rank * sizeof(int)) && offset == size * EACH + ordered);
    MPI_File_close(&file);
}

/* Every rank writes and reads the same runs, and never sees a mixture. */
static void atomic_mode(void) {
    enum { RUNS = 300 };
    int values[RUNS], is_atomic;
    MPI_Datatype spaced;
    MPI_File file = open_with("", NEW, "romio_ds_read disable romio_ds_write disable");
    MPI_Type_create_resized(MPI_INT, 0, 12, &spaced), MPI_Type_commit(&spaced);
    MPI_File_set_view(file, 0, MPI_INT, spaced, "native", MPI_INFO_NULL), MPI_Type_free(&spaced);
    MPI_File_set_atomicity(file, 1), MPI_File_get_atomicity(file, &is_atomic);
    CHECK(is_atomic);
    for (int round = 0; round < 40; round++) {
        for (int i = 0; i < RUNS; i++) values[i] = round * size + rank;
        if (round % 3 == 0) MPI_File_write_at_all(file, 0, values, RUNS, MPI_INT, &status);
        else MPI_File_iwrite_at(file, 0, values, RUNS, MPI_INT, &request), MPI_Wait(&request, &status);
        MPI_File_read_at(file, 0, values, RUNS, MPI_INT, &status);
        for (int i = 0; i < RUNS; i++) CHECK(values[i] == values[0]);
    }
    MPI_File_close(&file);
}

/* A representation that keeps an int in 2 bytes, and fails for a negative one. */
static int short_extent(MPI_Datatype type, MPI_Aint *extent, void *state) {
    *extent = 2;
    return type == MPI_INT && state == &rank ? MPI_SUCCESS : MPI_ERR_TYPE;
}

static int to_shorts(void *user, MPI_Datatype type, int count, void *stored, MPI_Offset position, void *state) {
    int *ints = (int *)user + position;
    for (int i = 0; i < count; i++) ((short *)stored)[i] = ints[i];
    return type == MPI_INT && state && ints[0] >= 0 ? MPI_SUCCESS : MPI_ERR_OTHER;
}

static int from_shorts(void *user, MPI_Datatype type, int count, void *stored, MPI_Offset position, void *state) {
    for (int i = 0; i < count; i++) ((int *)user)[position + i] = ((short *)stored)[i];
    return type == MPI_INT && state ? MPI_SUCCESS : MPI_ERR_OTHER;
}

static void representations(void) {
    char name[MPI_MAX_DATAREP_STRING];
    unsigned char bytes[64];
    MPI_Datatype etype, filetype, every_other;
    MPI_Aint extent;
    MPI_File file = open_with("", NEW, "");
    /* A long has 4 bytes there, and the stride of the view shrinks with it. */
    long longs[] = {-2, 258}, back[3] = {0, 0, 7};
    MPI_Type_vector(2, 1, 2, MPI_LONG, &every_other), MPI_Type_commit(&every_other);
    MPI_File_set_view(file, 12 * rank, MPI_LONG, every_other, "external32", MPI_INFO_NULL), MPI_Type_free(&every_other);
    MPI_File_get_view(file, &offset, &etype, &filetype, name), MPI_File_get_type_extent(file, filetype, &extent);
    CHECK(offset == 12 * rank && etype == MPI_LONG && extent == 12 && !strcmp(name, "external32"));
    MPI_Type_free(&filetype);
    MPI_File_write_all(file, longs, 2, MPI_LONG, &status);
    CHECK(count_in(&status, MPI_LONG) == 2 && contents(bytes, sizeof bytes) == 12u * size);
    CHECK(!memcmp(bytes + 12 * rank, "\xff\xff\xff\xfe\0\0\0\0\0\0\1\2", 12));
    MPI_File_read_at(file, 0, back, rank == size - 1 ? 3 : 2, MPI_LONG, &status);
    CHECK(count_in(&status, MPI_LONG) == 2 && back[0] == -2 && back[1] == 258 && back[2] == 7);

    int ints[] = {rank, 1000}, got[3] = {0, 0, 7};
    CHECK(MPI_Register_datarep("shorts", from_shorts, to_shorts, short_extent, &rank) == MPI_SUCCESS);
    FAILS(MPI_ERR_DUP_DATAREP, MPI_Register_datarep("shorts", from_shorts, to_shorts, short_extent, &rank));
    MPI_File_set_size(file, 0), MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "shorts", MPI_INFO_NULL);
    MPI_File_write_ordered(file, ints, 2, MPI_INT, &status);
    CHECK(contents(bytes, sizeof bytes) == 4u * size && bytes[4 * rank] == rank);
    MPI_File_iread_at_all(file, 2 * size - 2, got, 3, MPI_INT, &request), MPI_Wait(&request, &status);
    CHECK(count_in(&status, MPI_INT) == 2 && got[0] == size - 1 && got[1] == 1000 && got[2] == 7);
    MPI_File_set_errhandler(file, MPI_ERRORS_RETURN);
    ints[0] = rank - 1;
    FAILS(rank ? MPI_SUCCESS : MPI_ERR_CONVERSION, MPI_File_write_at_all(file, 0, ints, 2, MPI_INT, &status));
    FAILS(MPI_ERR_CONVERSION, MPI_File_set_view(file, 0, MPI_FLOAT, MPI_FLOAT, "shorts", MPI_INFO_NULL));
    FAILS(MPI_ERR_UNSUPPORTED_DATAREP, MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "unknown", MPI_INFO_NULL));
    MPI_File_close(&file);
}

static MPI_File failed_file;
static int failed_class;

static void note(MPI_File *file, int *code, ...) { failed_file = *file, failed_class = class_of(*code); }

/* One rank's wrong argument keeps no other waiting. */
static void misuse(void) {
    int value = 0, places[] = {1, 0};
    MPI_Errhandler handler;
    MPI_Datatype backwards;
    MPI_File file;
    make_file(&value, sizeof value);
    MPI_File_create_errhandler(note, &handler), MPI_File_set_errhandler(MPI_FILE_NULL, handler), MPI_Errhandler_free(&handler);
    MPI_File_open(WORLD, path, MPI_MODE_RDONLY | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_RETURN);
    MPI_File_write(file, &value, 1, MPI_INT, &status);
    CHECK(failed_file == file && failed_class == MPI_ERR_READ_ONLY && count_in(&status, MPI_INT) == 0);
    FAILS(rank ? MPI_SUCCESS : MPI_ERR_COUNT, MPI_File_read_all(file, &value, rank ? 1 : -1, MPI_INT, &status));
    FAILS(rank ? MPI_SUCCESS : MPI_ERR_ARG, MPI_File_read_at_all(file, rank ? 0 : -1, &value, 1, MPI_INT, &status));
    FAILS(MPI_ERR_ARG, MPI_File_read_at(file, INT64_MAX, &value, 1, MPI_INT, &status));
    FAILS(MPI_ERR_ARG, MPI_File_seek(file, -9, MPI_SEEK_END));
    FAILS(MPI_ERR_ARG, MPI_File_set_view(file, rank ? 0 : -5, MPI_INT, MPI_INT, "native", MPI_INFO_NULL));
    FAILS(MPI_ERR_TYPE, MPI_File_set_view(file, 0, MPI_INT, MPI_SHORT, "native", MPI_INFO_NULL));
    MPI_Type_create_indexed_block(2, 1, places, MPI_INT, &backwards), MPI_Type_commit(&backwards);
    FAILS(MPI_ERR_IO, MPI_File_set_view(file, 0, MPI_INT, rank ? MPI_INT : backwards, "native", MPI_INFO_NULL));
    MPI_Type_free(&backwards);
    MPI_File_get_size(file, NULL);
    CHECK(failed_class == MPI_ERR_ARG);
    FAILS(MPI_ERR_OTHER, MPI_File_read_all_end(file, &value, &status));
    if (size > 1) {
        FAILS(MPI_ERR_NOT_SAME, MPI_File_set_atomicity(file, rank));
        FAILS(MPI_ERR_NOT_SAME, rank ? MPI_File_sync(file) : MPI_File_read_all(file, &value, 1, MPI_INT, &status));
        FAILS(MPI_ERR_NOT_SAME, rank ? MPI_File_sync(file) : MPI_File_read_ordered(file, &value, 1, MPI_INT, &status));
    }
    MPI_File stale = file;
    CHECK(MPI_File_close(&file) == MPI_SUCCESS);
    FAILS(MPI_ERR_FILE, MPI_File_sync(stale));
}

/* Ranks that give different names must not aggregate each other's data. */
static void different_files(void) {
    char own[320];
    int ints[2] = {rank, rank}, got[10];
    MPI_File file;
    snprintf(own, sizeof own, "%s%d", path, rank), fclose(fopen(own, "w"));
    MPI_File_open(WORLD, own, NEW, MPI_INFO_NULL, &file), interleave(file, 0, MPI_INT);
    MPI_File_write_all(file, ints, 2, MPI_INT, &status), MPI_File_read_at(file, 0, got, 2, MPI_INT, &status);
    CHECK(count_in(&status, MPI_INT) == 2 && got[1] == rank);
    MPI_File_close(&file);
}

int main(void) {
    begin();
    opening(), pointers(), overlapping_views(), shared_pointer(), atomic_mode(), representations(), misuse(), different_files();
    return end();
}
