/* Uses the stand-in through libibverbs and libmlx5, mostly by their extended interfaces. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (printf("line %d: %s\n", __LINE__, #holds), exit(1)))
#define ADDRESS(pointer) ((uintptr_t)(pointer))
enum { ALL = 15, QKEY = 7, SIZE = 1 << 20, PATIENT = 7 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_mr *mr;
static struct ibv_port_attr port;
static struct { _Alignas(8) char out[SIZE], in[SIZE]; } memory;
static long (*count)(const char *);

struct end { struct ibv_qp *qp; struct ibv_qp_ex *ex; struct ibv_cq_ex *cq; };

static void open_device(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
    CHECK(!ibv_query_port(context, 1, &port) && (channel = ibv_create_comp_channel(context)));
    struct ibv_parent_domain_init_attr parent = {
        .pd = ibv_alloc_pd(context), .td = ibv_alloc_td(context, &(struct ibv_td_init_attr){0})};
    CHECK(parent.td && (pd = ibv_alloc_parent_domain(context, &parent)));
    CHECK((mr = ibv_reg_mr(parent.pd, &memory, sizeof memory, ALL | IBV_ACCESS_RELAXED_ORDERING)));
    for (int i = 0; i < SIZE; i++) memory.out[i] = (char)(i % 251 + 1);
}

static struct end make(enum ibv_qp_type type, int cqe_size, struct ibv_srq *srq) {
    struct ibv_cq_init_attr_ex cq = {
        .cqe = 15, .channel = channel, .wc_flags = IBV_WC_STANDARD_FLAGS, .parent_domain = pd,
        .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
        .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED};
    struct mlx5dv_cq_init_attr size = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = cqe_size};
    struct end end = {.cq = cqe_size ? mlx5dv_create_cq(context, &cq, &size) : ibv_create_cq_ex(context, &cq)};
    CHECK(end.cq);
    struct ibv_qp_init_attr_ex qp = {
        .send_cq = ibv_cq_ex_to_cq(end.cq), .recv_cq = ibv_cq_ex_to_cq(end.cq), .srq = srq, .pd = pd,
        .cap = {32, 32, 2, 2, 200}, .qp_type = type,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .send_ops_flags = type == IBV_QPT_RC ? 0x7f : IBV_QP_EX_WITH_SEND};
    CHECK((end.qp = ibv_create_qp_ex(context, &qp)));
    end.ex = ibv_qp_to_qp_ex(end.qp);
    return end;
}

static void connect_to(struct end end, int lid, uint32_t qpn, int rnr_retry) {
    static const int masks[2][3] = {
        {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN},
        {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC}};
    struct ibv_qp_attr attr = {
        .port_num = 1, .qkey = QKEY, .qp_access_flags = ALL, .ah_attr = {.dlid = lid, .port_num = 1},
        .path_mtu = IBV_MTU_4096, .dest_qp_num = qpn, .min_rnr_timer = 12, .timeout = 10, .retry_cnt = 7,
        .rnr_retry = rnr_retry, .max_rd_atomic = 16, .max_dest_rd_atomic = 16, .qp_state = IBV_QPS_RTS};
    CHECK(ibv_modify_qp(end.qp, &attr, IBV_QP_STATE) == EINVAL);
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        CHECK(!ibv_modify_qp(end.qp, &attr, IBV_QP_STATE | masks[end.qp->qp_type == IBV_QPT_RC][attr.qp_state - 1]));
    CHECK(!ibv_query_qp(end.qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}) && attr.qp_state == IBV_QPS_RTS);
}

static struct end a, b;

static void destroy(struct end end) {
    if (!end.qp) return;
    CHECK(ibv_destroy_cq(ibv_cq_ex_to_cq(end.cq)) == EBUSY);
    CHECK(!ibv_destroy_qp(end.qp) && !ibv_destroy_cq(ibv_cq_ex_to_cq(end.cq)));
}

static void pair(enum ibv_qp_type type, int cqe_size, struct ibv_srq *srq, int rnr_retry) {
    destroy(a), destroy(b);
    a = make(type, cqe_size, NULL), b = make(type, cqe_size, srq);
    connect_to(a, port.lid, b.qp->qp_num, rnr_retry), connect_to(b, port.lid, a.qp->qp_num, rnr_retry);
}

static struct ibv_wc completion(struct end end) {
    while (ibv_start_poll(end.cq, &(struct ibv_poll_cq_attr){0}) == ENOENT) usleep(10);
    struct ibv_wc wc = {.wr_id = end.cq->wr_id, .status = end.cq->status};
    if (!wc.status) {
        wc.byte_len = ibv_wc_read_byte_len(end.cq), wc.src_qp = ibv_wc_read_src_qp(end.cq);
        wc.imm_data = ibv_wc_read_imm_data(end.cq);
    }
    ibv_end_poll(end.cq);
    return wc;
}

static void post_receive(int length) {
    memset(memory.in, 0, length + 1);
    struct ibv_sge halves[] = {
        {ADDRESS(memory.in), length / 2, mr->lkey}, {ADDRESS(memory.in + length / 2), length - length / 2, mr->lkey}};
    struct ibv_recv_wr request = {.wr_id = length, .sg_list = halves, .num_sge = 2}, *bad;
    CHECK(!(b.qp->srq ? ibv_post_srq_recv(b.qp->srq, &request, &bad) : ibv_post_recv(b.qp, &request, &bad)));
}

static void start(void) { ibv_wr_start(a.ex), a.ex->wr_flags = IBV_SEND_SIGNALED; }

static void finish(void *buffer, int length) {
    ibv_wr_set_sge(a.ex, mr->lkey, ADDRESS(buffer), length);
    CHECK(!ibv_wr_complete(a.ex));
}

static void post_send(int length) { start(), ibv_wr_send(a.ex), finish(memory.out, length); }

static int arrived(int length) { return !memcmp(memory.in, memory.out, length) && !memory.in[length]; }

static int readable(int fd, int milliseconds) { return poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds); }

static void sends(int cqe_size, struct ibv_srq *srq, int scattered) {
    pair(IBV_QPT_RC, cqe_size, srq, PATIENT);
    long before = count("scattered_receives");
    for (int length = 0; length <= 200; length++) {
        post_receive(256);
        start(), ibv_wr_send_imm(a.ex, length), ibv_wr_set_inline_data(a.ex, memory.out, length);
        CHECK(!ibv_wr_complete(a.ex) && !completion(a).status);
        struct ibv_wc wc = completion(b);
        CHECK(!wc.status && wc.wr_id == 256 && (int)wc.byte_len == length && (int)wc.imm_data == length);
        CHECK(arrived(length));
    }
    CHECK(count("scattered_receives") - before == scattered);
    post_receive(SIZE - 1), post_send(SIZE - 1);
    CHECK(!completion(a).status && !completion(b).status && arrived(SIZE - 1));
}

static void one_sided(void) {
    pair(IBV_QPT_RC, 64, NULL, PATIENT);
    memset(memory.in, 0, SIZE);
    long doorbells = count("doorbells"), blueflame = count("blueflame_doorbells"), cqes = count("send_cqes");
    ibv_wr_start(a.ex), a.ex->wr_flags = 0;
    for (int at = 0; at < 80; at += 8)
        ibv_wr_rdma_write(a.ex, mr->rkey, ADDRESS(memory.in + at)), ibv_wr_set_inline_data(a.ex, memory.out + at, 8);
    a.ex->wr_flags = IBV_SEND_SIGNALED, ibv_wr_rdma_write(a.ex, 0, 0), finish(NULL, 0);
    CHECK(!completion(a).status && arrived(80) && count("send_cqes") == cqes + 1);
    start(), ibv_wr_rdma_read(a.ex, mr->rkey, ADDRESS(memory.out)), finish(memory.in, SIZE - 1);
    CHECK(completion(a).byte_len == SIZE - 1 && arrived(SIZE - 1));
    if (getenv("MLX5_STANDIN_TRAP"))
        CHECK(count("doorbells") == doorbells + 2 && count("blueflame_doorbells") == blueflame + 1);

    uint64_t *word = (uint64_t *)memory.in;
    word[0] = 5;
    start(), ibv_wr_atomic_fetch_add(a.ex, mr->rkey, ADDRESS(word), 2), finish(word + 1, 8);
    CHECK(!completion(a).status && word[0] == 7 && word[1] == 5);
    start(), ibv_wr_atomic_cmp_swp(a.ex, mr->rkey, ADDRESS(word), 7, 9), finish(word + 1, 8);
    CHECK(!completion(a).status && word[0] == 9 && word[1] == 7);
}

static void datagrams(void) {
    pair(IBV_QPT_UD, 64, NULL, 0);
    struct ibv_ah *ah = ibv_create_ah(pd, &(struct ibv_ah_attr){.dlid = port.lid, .port_num = 1});
    post_receive(60);
    for (int wrong = 1; wrong >= 0; wrong--) {
        start(), ibv_wr_send(a.ex), ibv_wr_set_ud_addr(a.ex, ah, b.qp->qp_num, QKEY + wrong);
        finish(memory.out + wrong, 8);
    }
    struct ibv_wc wc = completion(b);
    CHECK(wc.byte_len == 48 && wc.src_qp == a.qp->qp_num && !memcmp(memory.in + 40, memory.out, 8));
}

static void events_and_rnr(void) {
    pair(IBV_QPT_RC, 64, NULL, PATIENT);
    struct ibv_cq *cq = ibv_cq_ex_to_cq(b.cq);
    CHECK(!ibv_req_notify_cq(cq, 0));
    post_send(8);
    CHECK(!readable(channel->fd, 50));
    post_receive(8);
    CHECK(!ibv_get_cq_event(channel, &cq, &(void *){0}) && !completion(b).status);
    ibv_ack_cq_events(cq, 1);
    post_receive(8), post_send(8);
    CHECK(!readable(channel->fd, 50));
    /* Arming behind a completion raises an event, which goes with its queue if it is never read. */
    CHECK(!ibv_req_notify_cq(cq, 0) && readable(channel->fd, 5000));
    pair(IBV_QPT_RC, 64, NULL, 2);
    CHECK(!readable(channel->fd, 0));
    post_send(8), post_send(8);
    CHECK(completion(a).status == IBV_WC_RNR_RETRY_EXC_ERR && completion(a).status == IBV_WC_WR_FLUSH_ERR);
}

static void expect_event(enum ibv_event_type type) {
    struct ibv_async_event event;
    CHECK(!ibv_get_async_event(context, &event) && event.event_type == type);
    ibv_ack_async_event(&event);
}

static void errors(struct ibv_srq *srq) {
    CHECK(!ibv_reg_mr(pd, (void *)4096, 1, 0) && errno == EFAULT);
    pair(IBV_QPT_RC, 64, NULL, PATIENT);
    post_receive(8);
    start(), ibv_wr_rdma_write(a.ex, mr->rkey, ADDRESS(memory.in + 1)), finish(memory.out, SIZE);
    CHECK(completion(a).status == IBV_WC_REM_ACCESS_ERR && completion(b).status == IBV_WC_WR_FLUSH_ERR);
    expect_event(IBV_EVENT_QP_ACCESS_ERR);
    pair(IBV_QPT_RC, 64, NULL, PATIENT);
    post_send(2 * SIZE + 1);
    CHECK(completion(a).status == IBV_WC_LOC_PROT_ERR);
    pair(IBV_QPT_RC, 64, srq, PATIENT);
    post_receive(100), post_send(101);
    CHECK(completion(a).status == IBV_WC_REM_INV_REQ_ERR && completion(b).status == IBV_WC_LOC_LEN_ERR);
    expect_event(IBV_EVENT_QP_LAST_WQE_REACHED);
    pair(IBV_QPT_RC, 64, NULL, PATIENT);
    for (int i = 0; i < 17; i++) start(), ibv_wr_rdma_write(a.ex, 0, 0), finish(NULL, 0);
    expect_event(IBV_EVENT_CQ_ERR);
}

int main(void) {
    alarm(60);
    CHECK((count = (long (*)(const char *))dlsym(RTLD_DEFAULT, "mlx5_standin_count")));
    /* The child is a second node, which exits once it has said where it was. */
    int ends[2], gone[2];
    CHECK(!pipe(ends));
    pid_t child = fork();
    open_device();
    if (!child) return write(ends[1], (int[]){port.lid, make(IBV_QPT_RC, 64, NULL).qp->qp_num}, sizeof gone) < 0;
    CHECK(read(ends[0], gone, sizeof gone) > 0 && wait(NULL) == child && gone[0] != port.lid);
    a = make(IBV_QPT_RC, 64, NULL), connect_to(a, gone[0], gone[1], PATIENT), post_send(8);
    CHECK(completion(a).status == IBV_WC_RETRY_EXC_ERR);

    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 7, .max_sge = 2}});
    CHECK(srq);
    sends(64, NULL, 32), sends(64, srq, 32), sends(128, NULL, 64), sends(128, srq, 64), sends(0, srq, 32);
    setenv("MLX5_CQE_SIZE", "128", 1), sends(0, srq, 64);
    one_sided(), datagrams(), events_and_rnr(), errors(srq);
    destroy(a), destroy(b);
    CHECK(!ibv_destroy_srq(srq) && !ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd));
    CHECK(count("cqs_128") == 6 && count("relaxed_registrations") == 1);
    CHECK(count("thread_domain_uars") == 1 && count("thread_domain_qps") == count("qps"));
    return 0;
}
