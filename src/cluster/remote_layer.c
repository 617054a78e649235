/* The life of a leader's layer: dividing it, having the servers make and load their shares, and
 * freeing them. */
#include "cluster/leader.h"
#include "cluster/recipe.h"
#include <stdlib.h>

static void fix_shares(moekit_cluster *cluster, moekit_cache *cache) {
    moekit_cache_counters counters = moekit_default_cache_counters();
    if (cache) moekit_cache_count(cache, &counters);
    cluster->members[0].greeting.memory = counters.budget;
    mk_set_shares(cluster->members, cluster->ranks);
    cluster->divided = true;
}

static moekit_status divide(moekit_layer *layer, moekit_error *error) {
    moekit_cluster *cluster = layer->settings.cluster;
    if (layer->trainable || layer->settings.device || layer->shard.parts)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "%s cannot have a cluster",
                       layer->trainable         ? "a trainable layer"
                       : layer->settings.device ? "a layer on a device"
                                                : "a layer of moekit/mpi.h");
    struct mk_remote_layer *remote = layer->remote =
        calloc(1, sizeof *remote + cluster->ranks * sizeof *remote->shares);
    if (!remote) return mk_fail_memory(error, "a layer's shares");
    remote->cluster = cluster;
    atomic_fetch_add(&cluster->references, 1);
    MK_TRY(mk_begin_turn(cluster, error));
    if (!cluster->divided) fix_shares(cluster, layer->settings.cache);
    mk_end_turn(cluster);
    mk_divide_experts(cluster->members, cluster->ranks, layer->index, mk_stored_experts(layer),
                      remote->shares);
    layer->shard = mk_shard_between(remote->shares[0].first, remote->shares[0].end);
    return MOEKIT_OK;
}

static bool mixes_instruction_sets(const moekit_cluster *cluster, const char *isa) {
    for (int rank = 1; rank < cluster->ranks; rank++) {
        const char *own = cluster->members[rank].greeting.own_isa;
        if (*own && strcmp(own, isa) != 0) return true;
    }
    return false;
}

static moekit_status send_recipe(const moekit_layer *layer,
                                 const struct mk_description *description, int rank,
                                 moekit_error *error) {
    struct mk_message *message =
        mk_order_create(layer, (struct mk_order){.kind = MK_ORDER_MAKE}, mk_recipe_bytes(layer));
    if (message) {
        struct mk_recipe *recipe = mk_order_body(message);
        mk_recipe_write(layer, description, recipe);
        recipe->first = layer->remote->shares[rank].first;
        recipe->end = layer->remote->shares[rank].end;
    }
    return mk_link_send(layer->remote->cluster->link, rank, message, error);
}

static moekit_status check_facts(const moekit_layer *layer,
                                 const struct mk_description *description, int rank,
                                 const struct mk_layer_facts *facts, moekit_error *error) {
    struct mk_share share = layer->remote->shares[rank];
    uint64_t checksum = 0;
    MK_TRY(mk_sample_experts(description, share.first, share.end, &checksum, error));
    struct mk_layer_facts own = mk_layer_facts(layer, checksum);
    moekit_status status = mk_compare_facts(facts, &own, error);
    if (status != MOEKIT_OK) mk_add_context(error, "rank %d", rank);
    return status;
}

static moekit_status make_shares(moekit_layer *layer, const struct mk_description *description,
                                 moekit_error *error) {
    moekit_cluster *cluster = layer->remote->cluster;
    /* Each instruction set has its own forms of int8 activations, but all can start from floats. */
    bool mixed = mixes_instruction_sets(cluster, layer->settings.isa);
    layer->routed.reads_floats |= mixed;
    cluster->info.unequal_bits |= mixed;
    layer->remote->serial = ++cluster->serials;
    for (int rank = 1; rank < cluster->ranks; rank++)
        MK_TRY(send_recipe(layer, description, rank, error));
    moekit_status status = MOEKIT_OK;
    for (int rank = 1; rank < cluster->ranks; rank++) {
        struct mk_layer_facts facts = {0};
        status = mk_take_reply(cluster, rank, &facts, sizeof facts, status, error);
        if (status == MOEKIT_OK) status = check_facts(layer, description, rank, &facts, error);
    }
    return status;
}

static moekit_status adopt(moekit_layer *layer, const struct mk_description *description,
                           moekit_error *error) {
    MK_TRY(mk_begin_turn(layer->remote->cluster, error));
    moekit_status status = make_shares(layer, description, error);
    mk_end_turn(layer->remote->cluster);
    return status;
}

static moekit_status tell_all(const moekit_layer *layer, enum mk_order_kind kind,
                              moekit_error *error) {
    const moekit_cluster *cluster = layer->remote->cluster;
    for (int rank = 1; rank < cluster->ranks; rank++)
        MK_TRY(mk_link_send(cluster->link, rank,
                            mk_order_create(layer, (struct mk_order){.kind = kind}, 0), error));
    return MOEKIT_OK;
}

/* This needs no turn, since no reply follows. A host's garbage collector may well call it from an
 * interrupt check, in the middle of another layer's turn. */
static void release(moekit_layer *layer) {
    if (layer->remote->serial) tell_all(layer, MK_ORDER_FREE, NULL);
    mk_cluster_release(layer->remote->cluster);
    free(layer->remote);
}

static moekit_status load(const moekit_layer *layer, moekit_experts_part part,
                          moekit_error *error) {
    moekit_cluster *cluster = layer->remote->cluster;
    MK_TRY(mk_begin_turn(cluster, error));
    moekit_status status = tell_all(layer, MK_ORDER_LOAD, error);
    if (status == MOEKIT_OK) {
        status = mk_load_held_experts(layer, part, error);
        for (int rank = 1; rank < cluster->ranks; rank++)
            status = mk_take_reply(cluster, rank, NULL, 0, status, error);
    }
    mk_end_turn(cluster);
    return status;
}

static moekit_status find_resident(const moekit_layer *layer, bool *resident, moekit_error *error) {
    moekit_cluster *cluster = layer->remote->cluster;
    MK_TRY(mk_begin_turn(cluster, error));
    moekit_status status = tell_all(layer, MK_ORDER_RESIDENT, error);
    bool told = status == MOEKIT_OK;
    for (int rank = 1; told && rank < cluster->ranks; rank++) {
        struct mk_share share = layer->remote->shares[rank];
        status = mk_take_reply(cluster, rank, resident + share.first, share.end - share.first,
                               status, error);
    }
    mk_end_turn(cluster);
    return status;
}

const struct mk_remote mk_remote_functions = {
    divide, adopt, release, load, mk_remote_experts, mk_remote_matmul, find_resident};
