/* On 20 nodes, the last rank has a word in each of 17 windows. The first window has data from all the others too, so
 * its aggregator comes to that word late: after the 17th, which is its second. */
#include "file.h"

enum { WINDOW = 4 << 20, WORDS = 17, BLOCK = 200000 };

int main(void) {
    static char block[BLOCK];
    long words[WORDS];
    MPI_Datatype spaced;
    begin();
    MPI_File file = open_with("", MPI_MODE_RDWR | MPI_MODE_CREATE, "cb_nodes 16 striping_unit 4194304 romio_cb_write enable");
    for (int i = 0; i < WORDS; i++) words[i] = i;
    MPI_Type_create_resized(MPI_LONG, 0, WINDOW, &spaced), MPI_Type_commit(&spaced);
    int is_last = rank == size - 1;
    MPI_File_set_view(file, is_last ? WINDOW - 8 : rank * BLOCK, MPI_BYTE, is_last ? spaced : MPI_BYTE, "native", MPI_INFO_NULL);
    MPI_File_write_all(file, is_last ? (void *)words : block, is_last ? sizeof words : BLOCK, MPI_BYTE, MPI_STATUS_IGNORE);
    if (is_last) MPI_File_read_at(file, 0, words, WORDS, MPI_LONG, MPI_STATUS_IGNORE);
    for (int i = 0; i < WORDS; i++) CHECK(words[i] == i);
    MPI_Type_free(&spaced), MPI_File_close(&file);
    return end();
}
