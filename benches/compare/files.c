/* MPI-IO with no hints: `files FOLDER ROW` reads or writes 32 MiB collectively, or with "-own" independently.
 *
 * Prints "io NAME MILLISECONDS CALLS MIB": the median time of the access and its view, and for one of them the calls and
 * bytes that the kernel counts as reads and writes, over all ranks. A write makes a new file, and a read finds the file in
 * the page cache. NAME is "mpi", and for contiguous blocks also "floor", which is plain pwrite or pread.
 */
#include "common.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

enum { X = 256, Y = 128, Z = 128, TOTAL = X * Y * Z, MOST_REPEATS = 21 };

static int rank, size, count, writes, is_own;
static char path[4096];
static double *data, *expected;

/* Sets `expected` to each element's index in the file. */
static MPI_Datatype filetype_of(const char *row, MPI_Offset *start) {
    MPI_Datatype type = MPI_DOUBLE;
    if (strstr(row, "subarray")) {
        /* The fastest dimension is cut first, so that no rank's part is contiguous. */
        int grid[3] = {0, 0, 0}, sizes[] = {X, Y, Z}, part[3], at[3];
        MPI_Dims_create(size, 3, grid);
        for (int axis = 2, rest = rank; axis >= 0; rest /= grid[2 - axis], axis--)
            part[axis] = sizes[axis] / grid[2 - axis], at[axis] = rest % grid[2 - axis] * part[axis];
        for (int i = 0; i < count; i++)
            expected[i] = ((at[0] + i / part[2] / part[1]) * Y + at[1] + i / part[2] % part[1]) * Z + at[2] + i % part[2];
        MPI_Type_create_subarray(3, sizes, part, at, MPI_ORDER_C, MPI_DOUBLE, &type), MPI_Type_commit(&type);
    } else if (strstr(row, "interleaved")) {
        for (int i = 0; i < count; i++) expected[i] = i * size + rank;
        MPI_Type_create_resized(MPI_DOUBLE, 0, size * sizeof(double), &type), MPI_Type_commit(&type);
    } else {
        for (int i = 0; i < count; i++) expected[i] = rank * count + i;
    }
    *start = strstr(row, "subarray") ? 0 : expected[0] * sizeof(double);
    return type;
}

static void add_counts(double counts[2], int sign) {
    double chars[2], calls[2];
    FILE *file = fopen("/proc/self/io", "r");
    require(file && fscanf(file, "rchar: %lf wchar: %lf syscr: %lf syscw: %lf", chars, chars + 1, calls, calls + 1) == 4, "counts");
    fclose(file);
    /* Reading them is a call too. */
    counts[0] += sign * (calls[0] + calls[1]) - (sign > 0), counts[1] += sign * (chars[0] + chars[1]) / (1 << 20);
}

/* On rank 0, makes the file that a read expects, or checks the one that was written. */
static void whole_file(int makes) {
    static double all[TOTAL];
    MPI_Barrier(WORLD);
    if (rank == 0) {
        FILE *file = fopen(path, makes ? "w" : "r");
        for (int i = 0; i < TOTAL; i++) all[i] = makes ? i : -1;
        require(file && (makes ? fwrite(all, sizeof all, 1, file) : fread(all, sizeof all, 1, file)) == 1, "a whole file");
        for (int i = 0; i < TOTAL; i++) require(all[i] == i, "the file's data");
        fclose(file);
    }
    MPI_Barrier(WORLD);
}

/* Fills `figures` with the seconds, calls and MiB of one access. */
static void access_once(int is_floor, MPI_Datatype type, MPI_Offset start, double figures[3]) {
    MPI_File file;
    ssize_t len = count * sizeof(double);
    if (writes && rank == 0) unlink(path);
    if (!writes) memset(data, 0, len);
    MPI_Barrier(WORLD);
    MPI_File_open(WORLD, path, writes ? MPI_MODE_WRONLY | MPI_MODE_CREATE : MPI_MODE_RDONLY, MPI_INFO_NULL, &file);
    int fd = is_floor ? open(path, O_RDWR) : -1;
    figures[1] = figures[2] = 0, add_counts(figures + 1, -1);
    MPI_Barrier(WORLD);
    double times[2] = {-now()};
    if (is_floor) {
        require((writes ? pwrite(fd, data, len, start) : pread(fd, data, len, start)) == len, "a whole block");
    } else {
        MPI_File_set_view(file, start, MPI_DOUBLE, type, "native", MPI_INFO_NULL);
        if (writes) (is_own ? MPI_File_write : MPI_File_write_all)(file, data, count, MPI_DOUBLE, MPI_STATUS_IGNORE);
        else (is_own ? MPI_File_read : MPI_File_read_all)(file, data, count, MPI_DOUBLE, MPI_STATUS_IGNORE);
    }
    times[1] = now();
    /* From the first rank's start to the last one's end. */
    MPI_Allreduce(MPI_IN_PLACE, times, 2, MPI_DOUBLE, MPI_MAX, WORLD);
    figures[0] = times[0] + times[1], add_counts(figures + 1, 1);
    MPI_Allreduce(MPI_IN_PLACE, figures + 1, 2, MPI_DOUBLE, MPI_SUM, WORLD);
    if (is_floor) close(fd);
    MPI_File_close(&file);
    require(!memcmp(data, expected, len), "the data");
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    double figures[2][MOST_REPEATS][3], spent = 0;
    int repeats = 0;
    MPI_Offset start;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    require(argc == 3 && size <= Z && !(size & (size - 1)), "a folder, a row, and a power of two of ranks");
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    snprintf(path, sizeof path, "%s/file", argv[1]);
    count = TOTAL / size, writes = !!strstr(argv[2], "write"), is_own = !!strstr(argv[2], "-own");
    data = malloc(count * sizeof(double)), expected = malloc(count * sizeof(double));
    MPI_Datatype type = filetype_of(argv[2], &start);
    memcpy(data, expected, count * sizeof(double));
    int kinds = type == MPI_DOUBLE ? 2 : 1;
    if (!writes) whole_file(1);
    for (; repeats < MOST_REPEATS && spent < 0.3; spent += figures[0][repeats++][0])
        for (int kind = kinds - 1; kind >= 0; kind--) access_once(kind, type, start, figures[kind][repeats]);
    whole_file(0);
    for (int kind = 0; kind < kinds && rank == 0; kind++) {
        qsort(figures[kind], repeats, sizeof figures[0][0], ascending);
        double *median = figures[kind][(repeats - 1) / 2];
        printf("io %s %.3f %.0f %.1f\n", kind ? "floor" : "mpi", 1e3 * median[0], median[1], median[2]);
    }
    if (rank == 0) unlink(path);
    return MPI_Finalize();
}
