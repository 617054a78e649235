#include "mpi/group.h"

#include "base/numbers.h"
#include "base/sized.h"
#include "cluster/patience.h"
#include "os/clock.h"
#include "os/system.h"
#include <stdlib.h>

moekit_status mk_mpi_check(int code, moekit_error *error) {
    if (code == MPI_SUCCESS) return MOEKIT_OK;
    char text[MPI_MAX_ERROR_STRING] = "";
    MPI_Error_string(code, text, &(int){0});
    return mk_fail(error, MOEKIT_ERR_IO, "MPI failed: %s", text);
}

/* Without `may_sleep` it only yields. */
static int await(int code, MPI_Request request, bool may_sleep) {
    double start = mk_seconds_now();
    for (int done = 0; code == MPI_SUCCESS;) {
        code = MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE);
        if (done) break;
        mk_pause(may_sleep ? mk_seconds_now() - start : 0);
    }
    return code;
}

/* `code` is the result of the call that started the request. */
static moekit_status finish(int code, MPI_Request *request, bool may_sleep, moekit_error *error) {
    code = await(code, *request, may_sleep);
    /* NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): it does not know MPI_Ialltoallv() */
    int last = MPI_Wait(request, MPI_STATUS_IGNORE);
    return mk_mpi_check(code == MPI_SUCCESS ? last : code, error);
}

moekit_status mk_mpi_broadcast(const moekit_mpi *mpi, void *data, int bytes, int root,
                               moekit_error *error) {
    MPI_Request request = MPI_REQUEST_NULL;
    int code = MPI_Ibcast(data, bytes, MPI_BYTE, root, mpi->communicator, &request);
    return finish(code, &request, true, error);
}

moekit_status mk_mpi_reduce(const moekit_mpi *mpi, void *values, int count, MPI_Datatype type,
                            MPI_Op operation, moekit_error *error) {
    MPI_Request request = MPI_REQUEST_NULL;
    int code =
        MPI_Iallreduce(MPI_IN_PLACE, values, count, type, operation, mpi->communicator, &request);
    return finish(code, &request, true, error);
}

moekit_status mk_mpi_exchange_headers(moekit_mpi *mpi, moekit_error *error) {
    MPI_Request request = MPI_REQUEST_NULL;
    int bytes = sizeof *mpi->sent_headers;
    int code = MPI_Ialltoall(mpi->sent_headers, bytes, MPI_BYTE, mpi->received_headers, bytes,
                             MPI_BYTE, mpi->communicator, &request);
    mpi->counters.bytes_sent += bytes * (mpi->ranks - 1);
    return finish(code, &request, true, error);
}

moekit_status mk_mpi_transfer(const moekit_mpi *mpi, enum mk_flow out, const uint8_t *from,
                              uint8_t *to, moekit_error *error) {
    const struct mk_blocks *sent = &mpi->traffic.blocks[out];
    const struct mk_blocks *received = sent + 1;
    MPI_Request request = MPI_REQUEST_NULL;
    int code = MPI_Ialltoallv(from, sent->bytes, sent->starts, MPI_BYTE, to, received->bytes,
                              received->starts, MPI_BYTE, mpi->communicator, &request);
    return finish(code, &request, false, error);
}

moekit_status moekit_mpi_agree(moekit_mpi *mpi, moekit_status status, moekit_error *error) {
    MK_REQUIRE(mpi, error);
    int lowest = status == MOEKIT_OK ? mpi->ranks : mpi->rank;
    MK_TRY(mk_mpi_reduce(mpi, &lowest, 1, MPI_INT, MPI_MIN, error));
    if (lowest == mpi->ranks) return MOEKIT_OK;
    moekit_error cause = {status, "it failed, and kept no message"};
    if (lowest == mpi->rank && error) mk_set_error(&cause, status, "%s", error->message);
    MK_TRY(mk_mpi_broadcast(mpi, &cause, sizeof cause, lowest, error));
    static const char named[] = "rank ";
    if (strncmp(cause.message, named, strlen(named)) != 0)
        mk_add_context(&cause, "rank %d", lowest);
    if (error) *error = cause;
    return cause.status;
}

/* Finds the most ranks that may run on any one of this rank's CPUs. */
static moekit_status count_cpu_sharers(const moekit_mpi *machine, int *sharers,
                                       moekit_error *error) {
    bool own[MK_LISTED_CPUS];
    mk_own_cpus(own);
    int users[MK_LISTED_CPUS];
    for (int cpu = 0; cpu < MK_LISTED_CPUS; cpu++) users[cpu] = own[cpu];
    MK_TRY(mk_mpi_reduce(machine, users, MK_LISTED_CPUS, MPI_INT, MPI_SUM, error));
    *sharers = 1;
    for (int cpu = 0; cpu < MK_LISTED_CPUS; cpu++)
        if (own[cpu] && users[cpu] > *sharers) *sharers = users[cpu];
    return MOEKIT_OK;
}

static moekit_status find_place(moekit_mpi *mpi, moekit_error *error) {
    MK_TRY(mk_mpi_check(MPI_Comm_rank(mpi->communicator, &mpi->rank), error));
    return mk_mpi_check(MPI_Comm_size(mpi->communicator, &mpi->ranks), error);
}

static moekit_status meet_neighbours(moekit_mpi *mpi, moekit_error *error) {
    moekit_mpi machine = {0};
    MK_TRY(mk_mpi_check(MPI_Comm_split_type(mpi->communicator, MPI_COMM_TYPE_SHARED, 0,
                                            MPI_INFO_NULL, &machine.communicator),
                        error));
    moekit_status status = find_place(&machine, error);
    if (status == MOEKIT_OK) status = count_cpu_sharers(&machine, &mpi->cpu_sharers, error);
    MPI_Comm_free(&machine.communicator);
    MK_TRY(status);
    mpi->memory_sharers = machine.ranks;
    mpi->machines = machine.rank == 0;
    return mk_mpi_reduce(mpi, &mpi->machines, 1, MPI_INT, MPI_SUM, error);
}

static void carve_lists(void *object, struct mk_arena *arena) {
    moekit_mpi *mpi = object;
    mpi->sent_headers = MK_TAKE(arena, struct mk_round_header, mpi->ranks);
    mpi->received_headers = MK_TAKE(arena, struct mk_round_header, mpi->ranks);
    mpi->traffic = (struct mk_traffic){.peers = mpi->ranks, .own = mpi->rank};
    mk_traffic_take(&mpi->traffic, arena);
}

static moekit_status allocate(moekit_mpi *group, moekit_mpi **mpi, moekit_error *error) {
    MK_REQUIRE(mpi, error);
    MK_TRY(mk_pages_carve(&group->lists, carve_lists, group, error));
    *mpi = malloc(sizeof **mpi);
    return *mpi ? MOEKIT_OK : mk_fail_memory(error, "a group of ranks");
}

static moekit_status join(moekit_mpi *group, moekit_mpi **mpi, moekit_error *error) {
    MK_TRY(mk_mpi_check(MPI_Comm_set_errhandler(group->communicator, MPI_ERRORS_RETURN), error));
    MK_TRY(find_place(group, error));
    MK_TRY(meet_neighbours(group, error));
    return moekit_mpi_agree(group, allocate(group, mpi, error), error);
}

static bool mpi_is_running(void) {
    int begun = 0;
    int ended = 0;
    MPI_Initialized(&begun);
    MPI_Finalized(&ended);
    return begun && !ended;
}

/* Refuses the communicators for which MPI would end the process. */
static moekit_status check_communicator(MPI_Comm communicator, moekit_error *error) {
    if (!mpi_is_running())
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "MPI is not running: call MPI_Init() first");
    int between_groups = 0;
    if (communicator != MPI_COMM_NULL)
        MK_TRY(mk_mpi_check(MPI_Comm_test_inter(communicator, &between_groups), error));
    if (communicator != MPI_COMM_NULL && !between_groups) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the communicator is null or an intercommunicator");
}

static void leave(moekit_mpi *group) {
    if (mpi_is_running()) MPI_Comm_free(&group->communicator);
    mk_pages_free(&group->lists);
    mk_pages_free(&group->routing);
    mk_pages_free(&group->round);
}

moekit_status moekit_mpi_create(MPI_Comm communicator, moekit_mpi **mpi, moekit_error *error) {
    if (mpi) *mpi = NULL;
    MK_TRY(check_communicator(communicator, error));
    moekit_mpi group = {.counters = moekit_default_mpi_counters()};
    MK_TRY(mk_mpi_check(MPI_Comm_dup(communicator, &group.communicator), error));
    moekit_mpi *sent_headers = NULL;
    moekit_status status = join(&group, mpi ? &sent_headers : NULL, error);
    if (status == MOEKIT_OK && sent_headers) {
        *sent_headers = group;
        *mpi = sent_headers;
    } else {
        leave(&group);
        free(sent_headers);
    }
    return status;
}

void moekit_mpi_free(moekit_mpi *mpi) {
    if (mpi) leave(mpi);
    free(mpi);
}

void moekit_mpi_count(const moekit_mpi *mpi, moekit_mpi_counters *counters) {
    if (!mpi || !counters) return;
    moekit_mpi_counters now = mpi->counters;
    now.scratch_bytes = mpi->lists.bytes + mpi->routing.bytes + mpi->round.bytes;
    MK_SIZED_FILL(moekit_mpi_counters, counters, &now);
}
