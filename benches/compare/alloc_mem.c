/* Preloaded, this gives a program that calls MPI_Alloc_mem what most programs have: memory from malloc. */
#include <stdlib.h>

int MPI_Alloc_mem(long bytes, int info, void **base) {
    (void)info;
    if (!(*base = malloc(bytes ? bytes : 1))) abort();
    return 0;
}

int MPI_Free_mem(void *base) {
    free(base);
    return 0;
}
