/* ranks: 1 3 4
 * Random views and accesses, against a plain byte array. The arguments are a first seed and a count. */
#include "file.h"

enum { MOST = 1 << 14, ROOM = 1 << 20, UNTOUCHED = 0xee };

/* A type, and the offset of each of its bytes, which is worked out apart from the library. */
struct type {
    MPI_Datatype handle;
    int len, extent, offsets[MOST];
};

static unsigned state;
static unsigned char model[ROOM], found[ROOM], memory[ROOM], expected[ROOM];

static int below(int bound) { return rand_r(&state) % bound; }

static void place(struct type *whole, const struct type *item, int at, int count) {
    for (int n = 0; n < count; n++)
        for (int i = 0; i < item->len; i++) whole->offsets[whole->len++] = at + n * item->extent + item->offsets[i];
}

/* Ascending, with holes. `unit` is the size of `etype`. */
static void random_type(struct type *type, MPI_Datatype etype, int unit, int depth) {
    if (depth == 0) {
        MPI_Type_dup(etype, &type->handle), type->len = type->extent = unit;
        for (int i = 0; i < unit; i++) type->offsets[i] = i;
        return;
    }
    struct type *item = malloc(sizeof *item);
    random_type(item, etype, unit, depth - 1);
    int room = MOST / 4 / item->extent, most = room < 1 ? 1 : room > 48 ? 48 : room, lengths[48], places[48], end = 0;
    int count = 1 + below(most), length = 1 + below(most / count < 4 ? most / count : 4), stride = length + below(3);
    MPI_Datatype made;
    type->len = 0;
    switch (below(3)) {
    case 0:
        MPI_Type_vector(count, length, stride, item->handle, &made);
        for (int n = 0; n < count; n++) place(type, item, n * stride * item->extent, length);
        end = (count - 1) * stride + length;
        break;
    case 1:
        for (int n = 0; n < count; n++) {
            places[n] = end + below(3), lengths[n] = n ? below(length + 1) : length, end = places[n] + lengths[n];
            place(type, item, places[n] * item->extent, lengths[n]);
        }
        MPI_Type_indexed(count, lengths, places, item->handle, &made);
        break;
    default: {
        int sizes[] = {count + 1, stride}, subsizes[] = {count, length}, starts[] = {below(2), stride - length};
        MPI_Type_create_subarray(2, sizes, subsizes, starts, MPI_ORDER_C, item->handle, &made);
        for (int n = 0; n < count; n++) place(type, item, ((starts[0] + n) * stride + starts[1]) * item->extent, length);
        end = sizes[0] * stride;
    }
    }
    type->extent = end * item->extent + unit * below(3);
    MPI_Type_create_resized(made, 0, type->extent, &type->handle);
    MPI_Type_free(&made), MPI_Type_free(&item->handle), free(item);
}

static int offset_of(const struct type *type, int position) {
    return position / type->len * type->extent + type->offsets[position % type->len];
}

/* One rank's view and access. Every rank works out those of all. */
struct access {
    struct type file, memory;
    int displacement, first, count, bytes;
};

static void random_access(struct access *it, MPI_Datatype etype, int unit) {
    random_type(&it->file, etype, unit, below(4)), random_type(&it->memory, etype, unit, below(3));
    it->displacement = below(4) ? below(64) : below(ROOM / 4), it->first = below(3) ? 0 : below(50);
    int reach = 100 << below(12), most = (long)reach * it->file.len / it->file.extent / it->memory.len;
    it->count = below(8) ? below(most + 2) : 0;
    while (it->count * it->memory.extent > ROOM ||
           it->displacement + (long)((it->first * unit + it->count * it->memory.len) / it->file.len + 1) * it->file.extent > ROOM)
        it->count /= 2, it->first /= 2, it->displacement /= 2;
    it->bytes = it->count * it->memory.len;
}

#define ACCESS(verb)                                                                              \
    switch (form) {                                                                               \
    case 0: MPI_File_##verb##_at(file, first, memory, count, type, status); break;                \
    case 1: MPI_File_##verb(file, memory, count, type, status); break;                            \
    case 2: MPI_File_i##verb##_at_c(file, first, memory, count, type, &request); break;           \
    case 3: MPI_File_##verb##_at_all(file, first, memory, count, type, status); break;            \
    case 4: MPI_File_##verb##_all_c(file, memory, count, type, status); break;                    \
    case 5: MPI_File_i##verb##_all(file, memory, count, type, &request); break;                   \
    default:                                                                                      \
        MPI_File_##verb##_at_all_begin(file, first, memory, count, type);                         \
        MPI_File_##verb##_at_all_end(file, memory, status);                                       \
    }

static void access_in(int form, int writes, MPI_File file, MPI_Offset first, int count, MPI_Datatype type, MPI_Status *status) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_File_seek(file, first, MPI_SEEK_SET);
    dawdle();
    if (writes) ACCESS(write) else ACCESS(read)
    if (request != MPI_REQUEST_NULL) MPI_Wait(&request, status);
}

static void run(unsigned seed) {
    static const char *hints[] = {"", "", "romio_cb_write enable romio_cb_read enable", "cb_buffer_size 3000 cb_nodes 2",
        "cb_buffer_size 16384 cb_nodes 1 romio_no_indep_rw true", "cb_buffer_size 65536 cb_config_list *:*",
        "romio_cb_write disable romio_cb_read disable ind_rd_buffer_size 700 ind_wr_buffer_size 5000",
        "romio_ds_read disable romio_ds_write disable striping_unit 1000 cb_buffer_size 50000"};
    static struct access it, mine;
    state = seed;
    int len = below(2) ? below(ROOM / 4) : below(2000);
    for (int i = 0; i < ROOM; i++) model[i] = i < len ? i % 251 : 0;
    make_file(model, len);
    MPI_File file = open_with(below(4) ? "" : "nfs:", MPI_MODE_RDWR, hints[below(sizeof hints / sizeof *hints)]);
    MPI_File_set_atomicity(file, below(8) == 0);
    for (int step = 0; step < 6; step++) {
        int kind = below(3), unit = (int[]){1, 4, 8}[kind], writes = below(2), form = below(7), moved = 0;
        /* In external32 an element's bytes are in the opposite order. */
        int flip = below(4) ? 0 : unit - 1;
        MPI_Datatype etype = (MPI_Datatype[]){MPI_BYTE, MPI_INT32_T, MPI_INT64_T}[kind];
        MPI_Status status;
        for (int other = 0; other < size; other++) {
            random_access(&it, etype, unit);
            if (other == rank) mine = it, memset(memory, UNTOUCHED, ROOM), memset(expected, UNTOUCHED, ROOM);
            for (int i = 0; i < it.bytes && (writes || other == rank); i++) {
                int at = it.displacement + offset_of(&it.file, it.first * unit + i), place = offset_of(&it.memory, i ^ flip);
                /* Ranks that write the same byte give it the same value. */
                if (writes) model[at] = at * 7 + at / 256 + step, len = at < len ? len : at + 1;
                if (other != rank || (!writes && at + flip - (i & flip) >= len)) continue;
                expected[place] = model[at], moved++;
                if (writes) memory[place] = model[at];
            }
            if (other != rank) MPI_Type_free(&it.file.handle), MPI_Type_free(&it.memory.handle);
        }
        MPI_Type_commit(&mine.file.handle), MPI_Type_commit(&mine.memory.handle);
        MPI_File_set_view(file, mine.displacement, etype, mine.file.handle, flip ? "external32" : "native", MPI_INFO_NULL);
        access_in(form, writes, file, mine.first, mine.count, mine.memory.handle, &status);
        MPI_Type_free(&mine.file.handle), MPI_Type_free(&mine.memory.handle);
        if (count_in(&status, MPI_BYTE) != moved || memcmp(memory, expected, ROOM)) {
            fprintf(stderr, "seed %u, step %d: moved %d bytes of %d, or wrong ones\n", seed, step, count_in(&status, MPI_BYTE), moved);
            exit(1);
        }
        if (contents(found, ROOM) != (size_t)len || memcmp(found, model, len)) {
            fprintf(stderr, "seed %u, step %d: the file differs from the model\n", seed, step);
            exit(1);
        }
    }
    MPI_File_close(&file);
}

int main(int argc, char **argv) {
    begin();
    int first = argc > 2 ? atoi(argv[1]) : 0, count = argc > 2 ? atoi(argv[2]) : 20;
    for (int seed = first; seed < first + count; seed++) run(seed);
    return end();
}
