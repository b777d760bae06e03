/* Interposes between a process and libibverbs, by LD_PRELOAD, and flips bit 4 of byte 3,000 in the
 * first send on a connection that is longer than that. The adapter then delivers it with a good checksum. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <string.h>

enum { OFFSET = 3000 };

static struct ibv_context *(*real_open)(struct ibv_device *);
static int (*real_post)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static int post(struct ibv_qp *pair, struct ibv_send_wr *request, struct ibv_send_wr **bad) {
    static int flipped;
    int sends = request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_SEND_WITH_IMM;
    if (!flipped && sends && pair->qp_type == IBV_QPT_RC &&
        request->num_sge == 1 && request->sg_list->length > OFFSET) {
        ((unsigned char *)request->sg_list->addr)[OFFSET] ^= 0x10;
        flipped = 1;
    }
    return real_post(pair, request, bad);
}

static struct ibv_context *open_device(struct ibv_device *device) {
    struct ibv_context *context = real_open(device);
    if (context) {
        real_post = context->ops.post_send;
        context->ops.post_send = post;
    }
    return context;
}

/* Twill looks the library's functions up by name. The version is x86-64's, as the guests are. */
void *dlsym(void *library, const char *name) {
    void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    /* Without it, Twill posts by the plain call. */
    if (strcmp(name, "ibv_qp_to_qp_ex") == 0) return NULL;
    /* It must be a tail call: RTLD_NEXT goes by the return address. */
    if (strcmp(name, "ibv_open_device") != 0) return real(library, name);
    real_open = real(library, name);
    return real_open ? open_device : NULL;
}
