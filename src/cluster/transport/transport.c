#include "transport.h"

#include <mpi.h>
#include <stdio.h>

_Static_assert(sizeof(MPI_Request) <= sizeof(mk_transfer), "a request must fit in a transfer");

static bool refuse(struct mk_endpoint *endpoint, const char *reason) {
    snprintf(endpoint->failure, sizeof endpoint->failure, "%s", reason);
    return false;
}

static bool succeeded(struct mk_endpoint *endpoint, int code) {
    if (code == MPI_SUCCESS) return true;
    char text[MPI_MAX_ERROR_STRING] = "";
    MPI_Error_string(code, text, &(int){0});
    snprintf(endpoint->failure, sizeof endpoint->failure, "MPI failed: %.400s", text);
    return false;
}

static bool start(struct mk_endpoint *endpoint, bool has_communicator) {
    int begun = 0;
    int ended = 0;
    int level = 0;
    MPI_Initialized(&begun);
    MPI_Finalized(&ended);
    if (ended) return refuse(endpoint, "MPI has ended, and a process can start it only once");
    if (has_communicator && !begun)
        return refuse(endpoint, "the communicator is not of the MPI that moekit's transport was "
                                "built with, which is not running");
    endpoint->started_mpi = !begun;
    int code = begun ? MPI_Query_thread(&level)
                     : MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
    if (!succeeded(endpoint, code)) return false;
    if (!begun) MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    return level >= MPI_THREAD_SERIALIZED ||
           refuse(endpoint, "a cluster needs MPI_THREAD_SERIALIZED, and MPI runs with less");
}

static bool open_endpoint(struct mk_endpoint *endpoint, bool has_communicator) {
    if (!start(endpoint, has_communicator)) return false;
    if (!has_communicator) endpoint->communicator = MPI_Comm_c2f(MPI_COMM_WORLD);
    MPI_Comm communicator = MPI_Comm_f2c(endpoint->communicator);
    if (communicator == MPI_COMM_NULL) return refuse(endpoint, "the communicator is null");
    char machine[MPI_MAX_PROCESSOR_NAME] = "";
    MPI_Get_processor_name(machine, &(int){0});
    snprintf(endpoint->machine, sizeof endpoint->machine, "%.255s", machine);
    return succeeded(endpoint, MPI_Comm_rank(communicator, &endpoint->rank)) &&
           succeeded(endpoint, MPI_Comm_size(communicator, &endpoint->ranks));
}

static void close_endpoint(struct mk_endpoint *endpoint) {
    if (endpoint->started_mpi) MPI_Finalize();
}

static bool send_bytes(struct mk_endpoint *endpoint, int rank, void *data, int bytes,
                       mk_transfer *transfer) {
    return succeeded(endpoint,
                     MPI_Isend(data, bytes, MPI_BYTE, rank, endpoint->tag,
                               MPI_Comm_f2c(endpoint->communicator), (MPI_Request *)transfer));
}

static bool receive_bytes(struct mk_endpoint *endpoint, int rank, void *data, int bytes,
                          mk_transfer *transfer) {
    return succeeded(endpoint,
                     MPI_Irecv(data, bytes, MPI_BYTE, rank, endpoint->tag,
                               MPI_Comm_f2c(endpoint->communicator), (MPI_Request *)transfer));
}

static bool test_transfer(struct mk_endpoint *endpoint, mk_transfer *transfer, bool *done) {
    int flag = 0;
    int code = MPI_Test((MPI_Request *)transfer, &flag, MPI_STATUS_IGNORE);
    *done = flag;
    return succeeded(endpoint, code);
}

__attribute__((visibility("default"))) const struct mk_transport MK_TRANSPORT = {
    open_endpoint, close_endpoint, send_bytes, receive_bytes, test_transfer};
