#include "cluster/shares.h"

#include "base/numbers.h"
#include <stdio.h>

struct mk_greeting mk_own_greeting(const struct mk_link *link) {
    struct mk_greeting greeting = {.automatic_budget = moekit_automatic_budget(0)};
    snprintf(greeting.version, sizeof greeting.version, "%s", moekit_version());
    snprintf(greeting.machine, sizeof greeting.machine, "%s", mk_link_endpoint(link)->machine);
    mk_own_cpus(greeting.cpus);
    return greeting;
}

static bool are_neighbours(const struct mk_member *a, const struct mk_member *b) {
    return !strncmp(a->greeting.machine, b->greeting.machine, MK_MACHINE_NAME);
}

int mk_find_neighbours(struct mk_member *members, int ranks) {
    int machines = 0;
    for (int rank = 0; rank < ranks; rank++) {
        members[rank].sharers = 0;
        for (int other = 0; other < ranks; other++) {
            if (other == rank) machines += !members[rank].sharers;
            members[rank].sharers += are_neighbours(&members[rank], &members[other]);
        }
    }
    return machines;
}

static int64_t automatic_budget(const struct mk_member *member) {
    return mk_max(1, member->greeting.automatic_budget / member->sharers);
}

struct mk_welcome mk_welcome_for(const struct mk_member *members, int ranks, int rank,
                                 double timeout) {
    const struct mk_member *member = &members[rank];
    int64_t given = member->greeting.memory;
    struct mk_welcome welcome = {timeout, given ? given : automatic_budget(member), 1};
    for (int cpu = 0; cpu < MK_LISTED_CPUS; cpu++) {
        int64_t users = 0;
        for (int other = 0; member->greeting.cpus[cpu] && other < ranks; other++)
            users += members[other].greeting.cpus[cpu] && are_neighbours(member, &members[other]);
        welcome.cpu_sharers = mk_max(welcome.cpu_sharers, users);
    }
    return welcome;
}

void mk_set_shares(struct mk_member *members, int ranks) {
    double total = 0;
    for (struct mk_member *member = members; member < members + ranks; member++) {
        int64_t given = member->greeting.memory;
        bool is_a_size = given > 0 && given != MOEKIT_UNLIMITED;
        member->share = (double)(is_a_size ? given : automatic_budget(member));
        total += member->share;
    }
    for (int rank = 0; rank < ranks; rank++) members[rank].share /= total;
}

/* Shares are whole experts. Each layer rounds at another point, which the golden ratio spreads
 * evenly, so a rank's total over the layers is close to its share even with 8 experts a layer.
 *
 * The leader's experts are the last. The rank with a token's first experts returns their sum as one
 * row, and that saving should go to a server. */
void mk_divide_experts(const struct mk_member *members, int ranks, int64_t layer, int64_t experts,
                       struct mk_share *shares) {
    double rounding = fmod(0.5 + fabs((double)layer) * 0.6180339887498949, 1);
    double before = 0;
    int64_t first = 0;
    for (int rank = 1; rank < ranks; rank++) {
        before += members[rank].share;
        int64_t end = mk_min(experts, (int64_t)(before * (double)experts + rounding));
        shares[rank] = (struct mk_share){first, end};
        first = end;
    }
    shares[0] = (struct mk_share){first, experts};
}
