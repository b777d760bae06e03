/* Shared by the programs that test files. They are inspected with plain stdio. */
#define _GNU_SOURCE
#include "check.h"

#include <sys/stat.h>

static int rank, size;
static char folder[256], path[300];

/* Starts MPI, and makes an empty folder for the file `path`. */
static inline void begin(void) {
    MPI_Init(NULL, NULL);
    rank = rank_in(WORLD), size = size_of(WORLD);
    snprintf(folder, sizeof folder, "%s/twill-files-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    if (rank == 0) CHECK(mkdtemp(folder));
    MPI_Bcast(folder, sizeof folder, MPI_CHAR, 0, WORLD);
    snprintf(path, sizeof path, "%s/data", folder);
}

/* The folder must hold no other file. */
static inline int end(void) {
    MPI_Barrier(WORLD);
    if (rank == 0) unlink(path);
    CHECK(rank > 0 || rmdir(folder) == 0);
    return MPI_Finalize();
}

/* Whether `fd` is that of `path`, and none of Twill's own. */
static inline int is_data(int fd) {
    struct stat one, other;
    return !fstat(fd, &one) && !stat(path, &other) && one.st_dev == other.st_dev && one.st_ino == other.st_ino;
}

/* Collective. */
static inline void make_file(const void *bytes, size_t len) {
    MPI_Barrier(WORLD);
    if (rank == 0) {
        FILE *file = fopen(path, "w");
        CHECK(fwrite(bytes, 1, len, file) == len && fclose(file) == 0);
    }
    MPI_Barrier(WORLD);
}

/* Collective. Returns how many bytes there were. */
static inline size_t contents(void *bytes, size_t most) {
    MPI_Barrier(WORLD);
    FILE *file = fopen(path, "r");
    size_t len = fread(bytes, 1, most, file);
    fclose(file);
    MPI_Barrier(WORLD);
    return len;
}

/* Opens `path` behind `prefix`. `hints` holds keys and values between spaces. */
static inline MPI_File open_with(const char *prefix, int mode, const char *hints) {
    char name[320], *words = strdup(hints), *key;
    MPI_Info info;
    MPI_File file;
    MPI_Info_create(&info);
    for (key = strtok(words, " "); key; key = strtok(NULL, " ")) MPI_Info_set(info, key, strtok(NULL, " "));
    snprintf(name, sizeof name, "%s%s", prefix, path);
    CHECK(MPI_File_open(WORLD, name, mode, info, &file) == MPI_SUCCESS);
    MPI_File_set_errhandler(file, MPI_ERRORS_ARE_FATAL);
    MPI_Info_free(&info), free(words);
    return file;
}

/* A view in which the ranks take one `etype` each in turn. */
static inline void interleave(MPI_File file, MPI_Offset start, MPI_Datatype etype) {
    int bytes;
    MPI_Datatype spaced;
    MPI_Type_size(etype, &bytes);
    MPI_Type_create_resized(etype, 0, (MPI_Aint)bytes * size, &spaced), MPI_Type_commit(&spaced);
    CHECK(MPI_File_set_view(file, start + rank * bytes, etype, spaced, "native", MPI_INFO_NULL) == MPI_SUCCESS);
    MPI_Type_free(&spaced);
}
