/* Divides the experts among the ranks by their memory, and a machine among its ranks. */
#ifndef MK_CLUSTER_SHARES_H
#define MK_CLUSTER_SHARES_H

#include "cluster/protocol.h"

/* What the leader knows of a rank, itself included. */
struct mk_member {
    struct mk_greeting greeting;
    int64_t sharers; /* the ranks of its machine, this one among them */
    double share;    /* of the experts */
};

/* Describes this process. */
struct mk_greeting mk_own_greeting(const struct mk_link *link);

/* Sets each member's `sharers`, and returns the number of machines. */
int mk_find_neighbours(struct mk_member *members, int ranks);

struct mk_welcome mk_welcome_for(const struct mk_member *members, int ranks, int rank,
                                 double timeout);

/* Sets each member's `share`, from the memory in its greeting. */
void mk_set_shares(struct mk_member *members, int ranks);

/* A run of experts. */
struct mk_share {
    int64_t first, end;
};

/* Gives each rank's experts in one layer, [ranks]. */
void mk_divide_experts(const struct mk_member *members, int ranks, int64_t layer, int64_t experts,
                       struct mk_share *shares);

#endif
