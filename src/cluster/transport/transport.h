/* All that a cluster needs from MPI. It lives in a module of its own, which is loaded by name, so
 * that nothing else links with MPI and one build of moekit serves any MPI. This header and
 * transport.c are the module's whole source. */
#ifndef MK_CLUSTER_TRANSPORT_TRANSPORT_H
#define MK_CLUSTER_TRANSPORT_TRANSPORT_H

#include <stdbool.h>
#include <stdint.h>

/* The module's one symbol. Its number changes with this header. */
#define MK_TRANSPORT moekit_transport_1

enum { MK_MACHINE_NAME = 256, MK_TRANSPORT_TEXT = 512 };

/* This process's place among the ranks. */
struct mk_endpoint {
    int communicator; /* as MPI_Comm_c2f() gives it */
    int tag;
    int rank, ranks;
    bool started_mpi; /* and so is to end it */
    char machine[MK_MACHINE_NAME];
    char failure[MK_TRANSPORT_TEXT]; /* why the last function returned false */
};

typedef uint64_t mk_transfer; /* holds an MPI_Request */

struct mk_transport {
    /* The caller sets the tag, and the communicator if it `has_communicator`. */
    bool (*open)(struct mk_endpoint *endpoint, bool has_communicator);
    void (*close)(struct mk_endpoint *endpoint);

    /* These return at once. */
    bool (*send)(struct mk_endpoint *endpoint, int rank, void *data, int bytes,
                 mk_transfer *transfer);
    bool (*receive)(struct mk_endpoint *endpoint, int rank, void *data, int bytes,
                    mk_transfer *transfer);
    bool (*test)(struct mk_endpoint *endpoint, mk_transfer *transfer, bool *done);
};

#endif
