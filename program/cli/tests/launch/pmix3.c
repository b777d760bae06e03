/* Stands in for the client library of PMIx 3, in a job of one rank whose server has gone. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { LOST_CONNECTION_TO_SERVER = -101, NOT_SUPPORTED = -47, UINT32 = 14 };

struct value {
    uint16_t type;
    union {
        uint32_t number;
        void *whole[3];
    } data;
};

typedef void handler(size_t, int, void *, void *, size_t, void *, size_t, void *, void *);

int PMIx_Register_event_handler(const int *codes, size_t count, void *info, size_t infos, handler *handle) {
    for (size_t index = 0; index < count; index++)
        if (codes[index] == LOST_CONNECTION_TO_SERVER) handle(0, codes[index], NULL, NULL, 0, NULL, 0, NULL, NULL);
    return 0;
}

/* Every size of the job is 1. */
int PMIx_Get(void *process, const char *key, void *info, size_t infos, struct value **value) {
    *value = malloc(sizeof **value);
    **value = (struct value){.type = UINT32, .data.number = 1};
    return 0;
}

const char *PMIx_Error_string(int status) {
    static char text[16];
    snprintf(text, sizeof text, "%d", status);
    return text;
}

#define RETURNS(name, status) \
    int PMIx_##name(void) { return status; }
RETURNS(Init, 0)
RETURNS(Finalize, 0)
RETURNS(Abort, 0)
RETURNS(Put, 0)
RETURNS(Commit, 0)
RETURNS(Fence, 0)
RETURNS(Fence_nb, NOT_SUPPORTED)
RETURNS(Get_nb, NOT_SUPPORTED)
RETURNS(Publish_nb, NOT_SUPPORTED)
RETURNS(Unpublish_nb, NOT_SUPPORTED)
RETURNS(Lookup_nb, NOT_SUPPORTED)
RETURNS(Spawn_nb, NOT_SUPPORTED)
