#include "cluster/link.h"

#include "base/numbers.h"
#include "cluster/patience.h"
#include "os/clock.h"
#include <stdlib.h>

/* Over TCP, Open MPI sends up to 64 KiB at once, and for more it first asks the receiver, which
 * costs a round trip. So a message goes in fragments below that size, as far as a decoding step
 * needs them. The last fragment takes all that is left. */
enum { FRAGMENT = 60 << 10 };

/* A message's `bytes` can also be one of these. */
enum { PULSE = 0, FAREWELL = -1 };

static const double default_timeout = 30;
static const double pulse_seconds = 0.2;
static const double idle_tick = 0.1, overlap_tick = 1e-4;

struct peer {
    struct mk_message *arriving;     /* NULL once the peer has closed */
    struct mk_message *first, *last; /* those that have arrived */
    double silence, quiet;           /* seconds since anything came from it, and went to it */
};

struct mk_link {
    const struct mk_transport *transport;
    struct mk_endpoint endpoint;
    int first_peer, end_peer; /* the leader talks to all servers, and a server to the leader */
    int process;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock; /* for all below, and for every call of MPI */
    pthread_cond_t changed;
    double timeout, polled;
    bool overlaps, closed, stopping;
    moekit_error failure;
    struct mk_message *leaving;
    struct peer peers[]; /* by rank */
};

struct mk_message *mk_message_create(int64_t bytes) {
    struct mk_message *message = malloc(sizeof *message + mk_max(bytes, 0));
    if (message) *message = (struct mk_message){.bytes = bytes};
    return message;
}

static moekit_status report(const struct mk_link *link, moekit_error *error) {
    if (link->failure.status != MOEKIT_OK && error) *error = link->failure;
    return link->failure.status;
}

static moekit_status fail_in_transport(struct mk_link *link, int rank) {
    return mk_fail(&link->failure, MOEKIT_ERR_IO, "rank %d is lost: %s", rank,
                   link->endpoint.failure);
}

/* Gives MPI those of a message's fragments that it does not have yet. */
static moekit_status post(struct mk_link *link, struct mk_message *message, int64_t bytes,
                          bool sending) {
    int64_t total = (int64_t)sizeof message->bytes + mk_max(bytes, 0);
    int64_t fragments = mk_min(mk_ceil_div(total, FRAGMENT), MK_MOST_FRAGMENTS);
    for (; message->fragments < fragments; message->fragments++) {
        int64_t start = (int64_t)message->fragments * FRAGMENT;
        int count = (int)(message->fragments + 1 < fragments ? FRAGMENT : total - start);
        uint8_t *data = (uint8_t *)message + offsetof(struct mk_message, bytes) + start;
        if (!(sending ? link->transport->send
                      : link->transport->receive)(&link->endpoint, message->rank, data, count,
                                                  &message->transfers[message->fragments]))
            return fail_in_transport(link, message->rank);
    }
    return MOEKIT_OK;
}

/* Counts the fragments that have passed, and says whether all have. */
static bool has_passed(struct mk_link *link, struct mk_message *message) {
    while (message->passed < message->fragments) {
        bool done = false;
        if (!link->transport->test(&link->endpoint, &message->transfers[message->passed], &done))
            fail_in_transport(link, message->rank);
        if (!done || link->failure.status != MOEKIT_OK) return false;
        message->passed++;
    }
    return true;
}

static moekit_status start_sending(struct mk_link *link, int rank, struct mk_message *message) {
    if (!message) return mk_fail_memory(&link->failure, "a message");
    message->rank = rank;
    message->next = link->leaving;
    link->leaving = message;
    link->peers[rank].quiet = 0;
    return post(link, message, message->bytes, true);
}

/* A message's size is not known before its first fragment is there. */
static moekit_status await_next(struct mk_link *link, int rank) {
    enum { FIRST_BYTES = FRAGMENT - sizeof(int64_t) };
    struct mk_message *message = link->peers[rank].arriving = mk_message_create(FIRST_BYTES);
    if (!message) return mk_fail_memory(&link->failure, "a message");
    message->rank = rank;
    return post(link, message, FIRST_BYTES, false);
}

static moekit_status await_rest(struct mk_link *link, struct peer *peer) {
    int64_t bytes = peer->arriving->bytes;
    MK_TRY(mk_check_range("a message's size", bytes, 0, MK_LONGEST_MESSAGE, &link->failure));
    struct mk_message *grown = realloc(peer->arriving, sizeof *grown + bytes);
    if (!grown) return mk_fail_memory(&link->failure, "a message");
    peer->arriving = grown;
    return post(link, grown, bytes, false);
}

static moekit_status take_arrivals(struct mk_link *link, int rank) {
    struct peer *peer = &link->peers[rank];
    while (peer->arriving) {
        struct mk_message *message = peer->arriving;
        int before = message->passed;
        bool passed = has_passed(link, message);
        if (message->passed > before) peer->silence = 0;
        if (!passed) break;
        if (message->fragments == 1 && message->bytes > FRAGMENT - (int64_t)sizeof(int64_t)) {
            MK_TRY(await_rest(link, peer));
            continue;
        }
        bool more = message->bytes != FAREWELL;
        peer->arriving = NULL;
        if (message->bytes > 0) {
            *(peer->first ? &peer->last->next : &peer->first) = message;
            peer->last = message;
        } else {
            free(message);
        }
        if (more) MK_TRY(await_next(link, rank));
    }
    return link->failure.status;
}

static moekit_status watch(struct mk_link *link, int rank, double seconds) {
    struct peer *peer = &link->peers[rank];
    peer->silence += seconds;
    peer->quiet += seconds;
    MK_TRY(take_arrivals(link, rank));
    /* The servers hold out for longer, so that the leader can tell its user before the launcher
     * ends it. A peer that has closed sends no pulses, so it counts only while this end closes. */
    double limit = link->endpoint.rank ? 2 * link->timeout : link->timeout;
    if (!peer->arriving && !link->closed) peer->silence = 0;
    if (peer->silence > limit && (peer->arriving || link->leaving))
        return mk_fail(&link->failure, MOEKIT_ERR_IO,
                       "rank %d is lost: nothing has come from it for %g seconds", rank, limit);
    if (peer->quiet < pulse_seconds || link->closed) return MOEKIT_OK;
    return start_sending(link, rank, mk_message_create(PULSE));
}

/* Does all that can be done without waiting. The lock must be held. */
static moekit_status advance(struct mk_link *link) {
    MK_TRY(link->failure.status);
    /* Time in which this process did not run, as in a suspended job, is no fault of a peer's. */
    double now = mk_seconds_now();
    double seconds = fmin(now - link->polled, 2 * idle_tick);
    link->polled = now;
    for (struct mk_message **place = &link->leaving; *place;) {
        struct mk_message *message = *place;
        if (has_passed(link, message)) {
            *place = message->next;
            free(message);
        } else {
            MK_TRY(link->failure.status);
            place = &message->next;
        }
    }
    for (int rank = link->first_peer; rank < link->end_peer; rank++)
        MK_TRY(watch(link, rank, seconds));
    return MOEKIT_OK;
}

static void *run_thread(void *context) {
    struct mk_link *link = context;
    pthread_mutex_lock(&link->lock);
    while (!link->stopping && advance(link) == MOEKIT_OK) {
        struct timespec until;
        timespec_get(&until, TIME_UTC);
        int64_t later = until.tv_nsec + llround(1e9 * (link->overlaps ? overlap_tick : idle_tick));
        until.tv_sec += later / 1000000000;
        until.tv_nsec = (int32_t)(later % 1000000000);
        pthread_cond_timedwait(&link->changed, &link->lock, &until);
    }
    pthread_mutex_unlock(&link->lock);
    return NULL;
}

static void stop_thread(struct mk_link *link) {
    pthread_mutex_lock(&link->lock);
    link->stopping = true;
    pthread_cond_signal(&link->changed);
    pthread_mutex_unlock(&link->lock);
    if (link->has_thread) pthread_join(link->thread, NULL);
    link->has_thread = false;
}

static moekit_status choose_timeout(double given, double *timeout, moekit_error *error) {
    const char *text = getenv("MOEKIT_MPI_TIMEOUT");
    *timeout = given != 0 ? given : default_timeout;
    if (given == 0 && text && *text) {
        char *end = NULL;
        *timeout = (double)strtoll(text, &end, 10);
        if (*end || *timeout < 1)
            return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                           "MOEKIT_MPI_TIMEOUT is '%s', but must be whole seconds, 1 or more",
                           text);
    }
    if (*timeout >= 1) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the timeout is %g, but must be 1 second or more",
                   given);
}

static moekit_status start(struct mk_link *link, moekit_error *error) {
    for (int rank = link->first_peer; rank < link->end_peer; rank++)
        if (await_next(link, rank) != MOEKIT_OK) return report(link, error);
    int failure = mk_start_background(&link->thread, 0, run_thread, link);
    link->has_thread = !failure;
    if (!failure) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_MEMORY, "cannot start a thread: %s", strerror(failure));
}

moekit_status mk_link_open(const moekit_cluster_options *options, struct mk_link **link,
                           moekit_error *error) {
    const struct mk_transport *transport = NULL;
    struct mk_endpoint endpoint;
    double timeout = 0;
    *link = NULL;
    MK_TRY(choose_timeout(options->timeout, &timeout, error));
    MK_TRY(mk_open_endpoint(options, &transport, &endpoint, error));
    struct mk_link *made = calloc(1, sizeof *made + endpoint.ranks * sizeof *made->peers);
    if (!made) return mk_fail_memory(error, "a link");
    made->transport = transport;
    made->endpoint = endpoint;
    made->first_peer = endpoint.rank ? 0 : 1;
    made->end_peer = endpoint.rank ? 1 : endpoint.ranks;
    made->process = mk_process_id();
    made->timeout = timeout;
    made->polled = mk_seconds_now();
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->changed, NULL);
    moekit_status status = start(made, error);
    if (status == MOEKIT_OK) *link = made;
    else mk_link_free(made);
    return status;
}

/* A forked child has the link's memory, but neither its thread nor its place in MPI. */
static moekit_status lock(struct mk_link *link, moekit_error *error) {
    if (link->process != mk_process_id())
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "a forked child cannot use a cluster");
    pthread_mutex_lock(&link->lock);
    return MOEKIT_OK;
}

static moekit_status unlock(struct mk_link *link, moekit_error *error) {
    moekit_status status = report(link, error);
    pthread_mutex_unlock(&link->lock);
    return status;
}

/* The lock must be held. */
static void wait_until(struct mk_link *link, bool (*ready)(const struct mk_link *link, int rank),
                       int rank) {
    double began = mk_seconds_now();
    while (!ready(link, rank) && advance(link) == MOEKIT_OK && !ready(link, rank)) {
        double waited = link->polled - began;
        pthread_mutex_unlock(&link->lock);
        mk_pause(waited);
        pthread_mutex_lock(&link->lock);
    }
}

static bool has_message(const struct mk_link *link, int rank) {
    return link->peers[rank].first || !link->peers[rank].arriving;
}

static bool has_ended(const struct mk_link *link, int rank) {
    return !link->peers[rank].arriving && !link->leaving;
}

moekit_status mk_link_send(struct mk_link *link, int rank, struct mk_message *message,
                           moekit_error *error) {
    moekit_status status = lock(link, error);
    if (status != MOEKIT_OK) {
        free(message);
        return status;
    }
    bool closed = link->closed;
    if (closed || link->failure.status != MOEKIT_OK) free(message);
    else start_sending(link, rank, message);
    MK_TRY(unlock(link, error));
    return closed ? mk_fail(error, MOEKIT_ERR_ARGUMENT, "the cluster is closed") : MOEKIT_OK;
}

moekit_status mk_link_receive(struct mk_link *link, int rank, struct mk_message **message,
                              moekit_error *error) {
    struct peer *peer = &link->peers[rank];
    *message = NULL;
    MK_TRY(lock(link, error));
    wait_until(link, has_message, rank);
    if (link->failure.status == MOEKIT_OK && peer->first) {
        *message = peer->first;
        peer->first = peer->first->next;
        (*message)->next = NULL;
    }
    return unlock(link, error);
}

moekit_status mk_link_status(struct mk_link *link, moekit_error *error) {
    MK_TRY(lock(link, error));
    return unlock(link, error);
}

moekit_status mk_link_fail(struct mk_link *link, const moekit_error *cause, moekit_error *error) {
    MK_TRY(lock(link, error));
    if (link->failure.status == MOEKIT_OK) link->failure = *cause;
    return unlock(link, error);
}

void mk_link_overlap(struct mk_link *link, bool on) {
    if (lock(link, NULL) != MOEKIT_OK) return;
    link->overlaps = on;
    if (on) pthread_cond_signal(&link->changed);
    unlock(link, NULL);
}

const struct mk_endpoint *mk_link_endpoint(const struct mk_link *link) { return &link->endpoint; }

double mk_link_timeout(const struct mk_link *link) { return link->timeout; }

void mk_link_set_timeout(struct mk_link *link, double seconds) {
    if (lock(link, NULL) != MOEKIT_OK) return;
    link->timeout = seconds;
    unlock(link, NULL);
}

/* Each end reads up to the other's farewell, so no message is left for a later link to find. */
moekit_status mk_link_close(struct mk_link *link, moekit_error *error) {
    MK_TRY(mk_link_status(link, error));
    stop_thread(link);
    pthread_mutex_lock(&link->lock);
    link->closed = true;
    for (int rank = link->first_peer; rank < link->end_peer; rank++)
        if (link->failure.status == MOEKIT_OK)
            start_sending(link, rank, mk_message_create(FAREWELL));
    for (int rank = link->first_peer; rank < link->end_peer; rank++)
        wait_until(link, has_ended, rank);
    if (link->failure.status == MOEKIT_OK) link->transport->close(&link->endpoint);
    return unlock(link, error);
}

/* MPI may still touch the messages that were under way on a link that was not closed, so those are
 * never freed. */
void mk_link_free(struct mk_link *link) {
    if (!link || link->process != mk_process_id()) return;
    stop_thread(link);
    for (int rank = link->first_peer; rank < link->end_peer; rank++)
        for (struct mk_message *next = link->peers[rank].first, *message; (message = next);) {
            next = message->next;
            free(message);
        }
    pthread_cond_destroy(&link->changed);
    pthread_mutex_destroy(&link->lock);
    free(link);
}
