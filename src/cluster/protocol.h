/* What the leader and its servers say to each other. All ranks run one version of moekit on
 * little-endian machines, so structs are sent as they are. */
#ifndef MK_CLUSTER_PROTOCOL_H
#define MK_CLUSTER_PROTOCOL_H

#include "cluster/link.h"
#include "os/system.h"

enum { MK_NAME_BYTES = 32 };

/* A server's first message. */
struct mk_greeting {
    char version[MK_NAME_BYTES]; /* first in every version; empty from a rank that does not serve */
    char machine[MK_MACHINE_NAME];
    char own_isa[MK_NAME_BYTES]; /* empty if it takes the leader's */
    int64_t memory;              /* the budget that it was given, or 0 */
    int64_t automatic_budget;    /* if it had its machine to itself */
    bool cpus[MK_LISTED_CPUS];
};

/* The leader's answer. */
struct mk_welcome {
    double timeout;
    int64_t budget;
    int64_t cpu_sharers; /* the most ranks that may run on any one of the server's CPUs */
};

/* Each of these but MK_ORDER_FREE gets a reply. Their bodies, and those of the replies, are: */
enum mk_order_kind {
    MK_ORDER_MAKE,     /* a recipe; a struct mk_layer_facts */
    MK_ORDER_FREE,     /* nothing */
    MK_ORDER_LOAD,     /* nothing; nothing */
    MK_ORDER_RESIDENT, /* nothing; a flag for each expert of the share */
    MK_ORDER_EXPERTS,  /* a round's tokens; their sums */
    MK_ORDER_MATMUL,   /* offsets for all experts, and the rows; their products */
};

/* Every later message of the leader's begins with this. */
struct mk_order {
    int32_t kind;
    int32_t serial;          /* the layer, counted from 1 in the order of making */
    int32_t tokens, top_k;   /* for MK_ORDER_EXPERTS */
    int32_t overlaps;        /* other messages are under way while this order is carried out */
    int16_t projection, raw; /* for MK_ORDER_MATMUL */
};

/* A reply begins with this. If it tells of a failure, its body is a moekit_error. */
struct mk_reply {
    int32_t failed;
    int32_t streams; /* the server's experts do not fit its budget */
};

static inline void *mk_order_body(struct mk_message *message) {
    return message->data + sizeof(struct mk_order);
}

static inline void *mk_reply_body(struct mk_message *message) {
    return message->data + sizeof(struct mk_reply);
}

#endif
