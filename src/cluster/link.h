/* Messages between the leader and each server, in order and with a bound on every wait.
 *
 * MPI moves data only while one of its functions runs, and says nothing of a rank that has gone. So
 * a link has a thread of its own, which keeps messages moving while its rank computes, and sends a
 * pulse whenever the rank has been quiet. A rank from which nothing arrives for the timeout is
 * lost. That ends the link for good, as does any failure of MPI. */
#ifndef MK_CLUSTER_LINK_H
#define MK_CLUSTER_LINK_H

#include "cluster/launch.h"

enum { MK_MOST_FRAGMENTS = 8 };

#define MK_LONGEST_MESSAGE ((int64_t)INT32_MAX)

/* It comes from malloc(). */
struct mk_message {
    struct mk_message *next;
    int rank;              /* at the other end */
    int fragments, passed; /* how many MPI has been given, and how many it has finished */
    mk_transfer transfers[MK_MOST_FRAGMENTS];

    /* These two are sent. */
    int64_t bytes;
    uint8_t data[];
};

struct mk_link;

/* Any number of threads may use a link at once. `options` must have this release's size. */
moekit_status mk_link_open(const moekit_cluster_options *options, struct mk_link **link,
                           moekit_error *error);

/* Waits for the other ends to close too, and ends MPI if the link started it. Does neither if the
 * link has failed. */
moekit_status mk_link_close(struct mk_link *link, moekit_error *error);

/* A link that has not been closed is abandoned: the other ends then lose this rank. */
void mk_link_free(struct mk_link *link);

const struct mk_endpoint *mk_link_endpoint(const struct mk_link *link);

double mk_link_timeout(const struct mk_link *link);
void mk_link_set_timeout(struct mk_link *link, double seconds);

/* Fails if the link has failed. */
moekit_status mk_link_status(struct mk_link *link, moekit_error *error);

/* Ends the link because of `cause`, for when the two ends can no longer keep in step. Returns the
 * status of its first failure. */
moekit_status mk_link_fail(struct mk_link *link, const moekit_error *cause, moekit_error *error);

/* While this is on, the link's thread looks for work often enough to keep a fast network busy. */
void mk_link_overlap(struct mk_link *link, bool on);

/* Returns NULL when out of memory. `bytes` must be positive. */
struct mk_message *mk_message_create(int64_t bytes);

/* Takes over the message, and returns at once. A NULL message fails the link for lack of memory,
 * so that the result of mk_message_create() needs no other check. */
moekit_status mk_link_send(struct mk_link *link, int rank, struct mk_message *message,
                           moekit_error *error);

/* Waits for a rank's next message, which the caller frees. Gives NULL if that rank has closed. */
moekit_status mk_link_receive(struct mk_link *link, int rank, struct mk_message **message,
                              moekit_error *error);

#endif
