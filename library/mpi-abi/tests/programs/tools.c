/* The tool information interface. ranks: 2 3 */
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>

#include "check.h"

typedef unsigned long long Count;

#define OK(call) CHECK((call) == MPI_SUCCESS)

static MPI_T_pvar_session session;

static MPI_T_cvar_handle control(const char *name, MPI_Datatype expected) {
    int index, count;
    MPI_Datatype datatype;
    MPI_T_cvar_handle handle;
    OK(MPI_T_cvar_get_index(name, &index));
    OK(MPI_T_cvar_get_info(index, NULL, NULL, NULL, &datatype, NULL, NULL, NULL, NULL, NULL));
    OK(MPI_T_cvar_handle_alloc(index, NULL, &handle, &count));
    CHECK(datatype == expected && (count == 1) == (expected != MPI_CHAR) && count <= 512);
    return handle;
}

static int int_in(MPI_T_cvar_handle handle) {
    int value;
    OK(MPI_T_cvar_read(handle, &value));
    return value;
}

static MPI_T_pvar_handle measure(MPI_T_pvar_session owner, const char *name, int class) {
    int index, count;
    MPI_T_pvar_handle handle;
    OK(MPI_T_pvar_get_index(name, class, &index));
    OK(MPI_T_pvar_handle_alloc(owner, index, NULL, &handle, &count));
    CHECK(count == 1);
    return handle;
}

static unsigned length_in(MPI_T_pvar_handle handle) {
    unsigned length[2] = {0, 77};
    OK(MPI_T_pvar_read(session, handle, length));
    CHECK(length[1] == 77);
    return length[0];
}

static Count value_in(MPI_T_pvar_session owner, MPI_T_pvar_handle handle) {
    Count value;
    OK(MPI_T_pvar_read(owner, handle, &value));
    return value;
}

static void strings_and_enumerations(void) {
    char name[16] = "untouched";
    int index, len = 0, count, value;
    MPI_T_enum switches;
    OK(MPI_T_cvar_get_index("TWILL_CHECK", &index));
    OK(MPI_T_cvar_get_info(index, name, &len, NULL, NULL, &switches, name, NULL, NULL, NULL));
    CHECK(len == sizeof "TWILL_CHECK" && !strcmp(name, "untouched"));
    len = 4;
    OK(MPI_T_cvar_get_info(index, name, &len, NULL, NULL, NULL, NULL, NULL, NULL, NULL));
    CHECK(len == sizeof "TWILL_CHECK" && !memcmp(name, "TWI\0uched", 10));

    OK(MPI_T_enum_get_info(switches, &count, NULL, NULL));
    OK(MPI_T_enum_get_item(switches, 1, &value, name, &len));
    CHECK(count == 2 && value == 1 && !strcmp(name, "on"));
    CHECK(MPI_T_enum_get_item(switches, 2, &value, name, &len) == MPI_T_ERR_INVALID_INDEX);
    CHECK(MPI_T_enum_get_info(MPI_T_ENUM_NULL, &count, NULL, NULL) == MPI_T_ERR_INVALID_HANDLE);
    CHECK(MPI_T_cvar_get_index("TWILL_CHEC", &index) == MPI_T_ERR_INVALID_NAME);
    CHECK(MPI_T_cvar_get_num(NULL) == MPI_T_ERR_INVALID);
}

/* Each variable is in a category, has a description, and is found again by its name. */
static void categories(void) {
    int categories, cvars, pvars, members[512], found, events;
    char name[128];
    OK(MPI_T_category_get_num(&categories));
    OK(MPI_T_cvar_get_num(&cvars));
    OK(MPI_T_pvar_get_num(&pvars));
    CHECK(MPI_T_cvar_get_info(cvars, 0, 0, 0, 0, 0, 0, 0, 0, 0) == MPI_T_ERR_INVALID_INDEX);
    CHECK(MPI_T_pvar_get_info(-1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0) == MPI_T_ERR_INVALID_INDEX);
    for (int category = 0; category < categories; category++) {
        int len = sizeof name, described, own_cvars, own_pvars, class;
        OK(MPI_T_category_get_info(category, name, &len, NULL, NULL, &own_cvars, &own_pvars, NULL));
        OK(MPI_T_category_get_index(name, &found));
        CHECK(found == category && own_cvars + own_pvars > 0);
        OK(MPI_T_category_get_cvars(category, 512, members));
        for (int at = 0; at < own_cvars; at++, cvars--) {
            len = sizeof name;
            OK(MPI_T_cvar_get_info(members[at], name, &len, 0, 0, 0, NULL, &described, 0, 0));
            OK(MPI_T_cvar_get_index(name, &found));
            CHECK(found == members[at] && described > 10);
        }
        OK(MPI_T_category_get_pvars(category, 512, members));
        for (int at = 0; at < own_pvars; at++, pvars--) {
            len = sizeof name;
            OK(MPI_T_pvar_get_info(members[at], name, &len, 0, &class, 0, 0, NULL, &described, 0, 0, 0, 0));
            OK(MPI_T_pvar_get_index(name, class, &found));
            CHECK(found == members[at] && described > 10);
            CHECK(MPI_T_pvar_get_index(name, MPI_T_PVAR_CLASS_STATE, &found) == MPI_T_ERR_INVALID_NAME);
        }
    }
    CHECK(cvars == 0 && pvars == 0);
    members[1] = -1;
    OK(MPI_T_category_get_cvars(0, 1, members));
    CHECK(members[1] == -1 && MPI_T_category_get_cvars(categories, 1, members) == MPI_T_ERR_INVALID_INDEX);
    OK(MPI_T_event_get_num(&events));
    CHECK(events == 0 && MPI_T_event_get_index("any", &found) == MPI_T_ERR_INVALID_NAME);
}

static void settings_before_init(void) {
    char text[512];
    MPI_Count size;
    int zero = 0, too_many = 65;
    setenv("TWILL_VERBS_RECEIVE_MEMORY", "1M", 1);
    OK(MPI_T_cvar_read(control("TWILL_VERBS_RECEIVE_MEMORY", MPI_COUNT), &size));
    CHECK(size == 1 << 20 && int_in(control("TWILL_VERBS_GID_INDEX", MPI_INT)) == -1);

    MPI_T_cvar_handle vcis = control("TWILL_VCIS", MPI_INT), freed = vcis;
    CHECK(MPI_T_cvar_write(vcis, &too_many) == MPI_T_ERR_INVALID && int_in(vcis) == 64);
    OK(MPI_T_cvar_handle_free(&vcis));
    CHECK(vcis == MPI_T_CVAR_HANDLE_NULL && MPI_T_cvar_read(freed, &zero) == MPI_T_ERR_INVALID_HANDLE);
    CHECK(MPI_T_cvar_write(control("TWILL_END_DEADLOCK", MPI_INT), &zero) == MPI_T_ERR_CVAR_SET_NEVER);
    CHECK(MPI_T_cvar_write(control("TWILL_COLLECTIVES", MPI_CHAR), "bcast=pigeon") == MPI_T_ERR_INVALID);

    /* `settings_after_init` looks for its effect. */
    MPI_T_cvar_handle layout = control("TWILL_FAKE_LAYOUT", MPI_CHAR);
    OK(MPI_T_cvar_write(layout, "0,1,2"));
    OK(MPI_T_cvar_read(layout, text));
    CHECK(!strcmp(text, "0,1,2"));
}

static void settings_after_init(void) {
    MPI_Comm node;
    int zero = 0;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    CHECK(size_of(node) == 1);
    MPI_Comm_free(&node);
    MPI_T_cvar_handle heap = control("TWILL_SHM_HEAP", MPI_INT);
    CHECK(MPI_T_cvar_write(heap, &zero) == MPI_T_ERR_CVAR_SET_NOT_NOW && int_in(heap) == 1);
}

/* Rank 0 alone reads, while the others have nothing more to send. */
static void queues(MPI_T_pvar_handle posted, MPI_T_pvar_handle unexpected) {
    int rank = rank_in(WORLD), size = size_of(WORLD), data[25] = {0}, index, count;
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    if (rank > 0) {
        for (int sent = 0; sent < rank; sent++) MPI_Send(data, 25, MPI_INT, 0, 1, comm);
        MPI_Send(NULL, 0, MPI_INT, 0, 2, comm);
        MPI_Recv(NULL, 0, MPI_INT, 0, 3, comm, MPI_STATUS_IGNORE);
        MPI_Comm_free(&comm);
        return;
    }
    Count by_source[3], early = size * (size - 1) / 2;
    MPI_T_pvar_handle sources, targets;
    MPI_Request requests[2];
    OK(MPI_T_pvar_get_index("unexpected_recvq_length_by_source", MPI_T_PVAR_CLASS_LEVEL, &index));
    MPI_Comm null = MPI_COMM_NULL;
    CHECK(MPI_T_pvar_handle_alloc(session, index, &null, &sources, &count) == MPI_T_ERR_INVALID);
    OK(MPI_T_pvar_handle_alloc(session, index, &comm, &sources, &count));
    OK(MPI_T_pvar_get_index("posted_recvq_length_by_source", MPI_T_PVAR_CLASS_LEVEL, &index));
    OK(MPI_T_pvar_handle_alloc(session, index, &comm, &targets, &count));
    CHECK(count == size);

    for (int from = 1; from < size; from++) MPI_Recv(NULL, 0, MPI_INT, from, 2, comm, MPI_STATUS_IGNORE);
    MPI_Irecv(NULL, 0, MPI_INT, 1, 9, comm, &requests[0]);
    MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 9, comm, &requests[1]);
    CHECK(length_in(posted) == 2 && length_in(unexpected) == early);
    MPI_T_pvar_handle bytes = measure(session, "unexpected_recvq_buffer_size", MPI_T_PVAR_CLASS_LEVEL);
    CHECK(value_in(session, bytes) == early * sizeof data);
    OK(MPI_T_pvar_read(session, sources, by_source));
    for (int from = 0; from < size; from++) CHECK(by_source[from] == (Count)from);
    OK(MPI_T_pvar_read(session, targets, by_source));
    for (int from = 0; from < size; from++) CHECK(by_source[from] == (from == 1));

    for (int at = 0; at < 2; at++) MPI_Cancel(&requests[at]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    while (early--) MPI_Recv(data, 25, MPI_INT, MPI_ANY_SOURCE, 1, comm, MPI_STATUS_IGNORE);
    CHECK(length_in(posted) == 0 && length_in(unexpected) == 0);
    for (int to = 1; to < size; to++) MPI_Send(NULL, 0, MPI_INT, to, 3, comm);
    MPI_Comm_free(&comm);
    OK(MPI_T_pvar_read(session, sources, by_source));
    CHECK(by_source[1] == 0);

    CHECK(MPI_T_pvar_start(session, posted) == MPI_T_ERR_PVAR_NO_STARTSTOP);
    CHECK(MPI_T_pvar_reset(session, posted) == MPI_T_ERR_PVAR_NO_WRITE);
    CHECK(MPI_T_pvar_write(session, posted, &count) == MPI_T_ERR_PVAR_NO_WRITE);
    CHECK(MPI_T_pvar_read(session, MPI_T_PVAR_ALL_HANDLES, by_source) == MPI_T_ERR_INVALID_HANDLE);
    OK(MPI_T_pvar_stop(session, MPI_T_PVAR_ALL_HANDLES));
}

static void pass_round(int times) {
    int rank = rank_in(WORLD), size = size_of(WORLD), token = 0;
    while (times--)
        MPI_Sendrecv_replace(&token, 1, MPI_INT, (rank + 1) % size, 0, (rank + size - 1) % size, 0, WORLD,
                             MPI_STATUS_IGNORE);
}

static void *read_in_own_session(void *unused) {
    for (int round = 0; round < 50; round++) {
        MPI_T_pvar_session own;
        OK(MPI_T_pvar_session_create(&own));
        CHECK(value_in(own, measure(own, "unexpected_recvq_buffer_size", MPI_T_PVAR_CLASS_LEVEL)) < 1000);
        OK(MPI_T_pvar_session_free(&own));
    }
    return unused;
}

static void threads(void) {
    pthread_t readers[2];
    for (int at = 0; at < 2; at++) pthread_create(&readers[at], NULL, read_in_own_session, NULL);
    pass_round(200);
    for (int at = 0; at < 2; at++) pthread_join(readers[at], NULL);
}

static MPI_T_pvar_handle sampled;
static volatile sig_atomic_t samples;

static void sample(int signal) {
    (void)signal;
    CHECK(length_in(sampled) < 100);
    samples++;
}

/* Most samples interrupt a probe that is using the queues. */
static void sampling(MPI_T_pvar_handle handle) {
    struct itimerval timer = {{0, 1000}, {0, 1000}}, off = {{0, 0}, {0, 0}};
    int flag;
    sampled = handle;
    signal(SIGALRM, sample);
    setitimer(ITIMER_REAL, &timer, NULL);
    while (samples < 50) MPI_Iprobe(MPI_ANY_SOURCE, 5, WORLD, &flag, MPI_STATUS_IGNORE);
    setitimer(ITIMER_REAL, &off, NULL);
    signal(SIGALRM, SIG_IGN);
}

/* The counting begins with the first handle, on connections that exist already. */
static void counters(void) {
    int own, data[25] = {0};
    MPI_Comm_rank(MPI_COMM_WORLD, &own);
    MPI_T_pvar_handle messages = measure(session, "shm_eager_messages", MPI_T_PVAR_CLASS_COUNTER);
    MPI_T_pvar_handle bytes = measure(session, "shm_eager_bytes", MPI_T_PVAR_CLASS_AGGREGATE);
    for (int round = 0; round < 3; round++) {
        if (round == 1) OK(MPI_T_pvar_start(session, MPI_T_PVAR_ALL_HANDLES));
        if (round == 2) OK(MPI_T_pvar_stop(session, messages));
        if (own == 0) MPI_Send(data, 25, MPI_INT, 1, 9, MPI_COMM_WORLD);
        if (own == 1) MPI_Recv(data, 25, MPI_INT, 0, 9, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    CHECK(value_in(session, messages) == (own == 0) && value_in(session, bytes) == (own == 0 ? 200 : 0));
    OK(MPI_T_pvar_reset(session, bytes));
    CHECK(value_in(session, bytes) == 0);
}

int main(void) {
    int level, count;
    CHECK(MPI_T_cvar_get_num(&count) == MPI_T_ERR_NOT_INITIALIZED);
    CHECK(MPI_T_finalize() == MPI_T_ERR_NOT_INITIALIZED);
    OK(MPI_T_init_thread(MPI_THREAD_SINGLE, &level));
    OK(MPI_T_init_thread(MPI_THREAD_MULTIPLE, &level));
    CHECK(level == MPI_THREAD_MULTIPLE);
    OK(MPI_T_finalize());
    strings_and_enumerations();
    categories();
    settings_before_init();
    OK(MPI_T_pvar_session_create(&session));
    MPI_T_pvar_handle posted = measure(session, "posted_recvq_length", MPI_T_PVAR_CLASS_LEVEL);
    MPI_T_pvar_handle unexpected = measure(session, "unexpected_recvq_length", MPI_T_PVAR_CLASS_LEVEL);
    CHECK(length_in(posted) == 0);

    MPI_Init(NULL, NULL);
    settings_after_init();
    queues(posted, unexpected);
    counters();
    threads();
    sampling(unexpected);
    MPI_Finalize();

    CHECK(length_in(unexpected) == 0 && int_in(control("TWILL_VCIS", MPI_INT)) == 64);
    MPI_T_pvar_session old = session;
    OK(MPI_T_finalize());
    CHECK(MPI_T_pvar_read(old, posted, &count) == MPI_T_ERR_NOT_INITIALIZED);
    OK(MPI_T_init_thread(MPI_THREAD_SINGLE, &level));
    CHECK(MPI_T_pvar_read(old, posted, &count) == MPI_T_ERR_INVALID_SESSION);
    OK(MPI_T_pvar_session_create(&session));
    CHECK(MPI_T_pvar_read(session, posted, &count) == MPI_T_ERR_INVALID_HANDLE);
    OK(MPI_T_pvar_session_free(&session));
    CHECK(session == MPI_T_PVAR_SESSION_NULL);
    return MPI_T_finalize();
}
