/* A server carries out the leader's orders, one after another. An order that fails is answered
 * with its error, and the server goes on. */
#include "cluster/server.h"

#include "base/sized.h"
#include "cluster/recipe.h"
#include "cluster/round.h"
#include "cluster/shares.h"
#include "family/model.h"
#include "threads/parallel.h"
#include <stdio.h>
#include <stdlib.h>

struct server {
    struct mk_link *link;
    moekit_model *model;
    moekit_options options;
    bool unequal_bits;
    moekit_workspace *workspace;
    struct mk_pages round;
    moekit_layer **layers; /* by serial number, from 1; NULL for those that are gone */
    int32_t serials;
    moekit_cache_counters counters; /* from before any layer was freed */
};

/* One order, and its reply as far as there is one. */
struct task {
    struct mk_order order;
    void *body;
    int64_t bytes;
    moekit_layer *layer;
    struct mk_message *reply;
};

static moekit_status begin_reply(struct task *task, int64_t bytes, moekit_error *error) {
    MK_TRY(mk_check_range("a reply's size", bytes, 0,
                          MK_LONGEST_MESSAGE - (int64_t)sizeof(struct mk_reply), error));
    task->reply = mk_message_create((int64_t)sizeof(struct mk_reply) + bytes);
    return task->reply ? MOEKIT_OK : mk_fail_memory(error, "a reply");
}

static moekit_status choose_isa(const struct server *server, const char *leaders, const char **isa,
                                moekit_error *error) {
    *isa = server->options.isa;
    if (server->unequal_bits) return MOEKIT_OK;
    for (int i = 0; !server->options.isa && moekit_isa_name(i); i++) {
        *isa = moekit_isa_name(i);
        if (!strcmp(*isa, leaders)) break;
    }
    if (*isa && !strcmp(*isa, leaders)) return MOEKIT_OK;
    return mk_fail(
        error, MOEKIT_ERR_UNSUPPORTED,
        "its instruction set is %s, but the leader's is %s: give the leader one that all "
        "ranks have, or serve with --unequal-bits",
        *isa, leaders);
}

struct making {
    const struct task *task;
    uint64_t checksum;
};

static moekit_status adapt(void *context, struct mk_description *description, moekit_error *error) {
    struct making *making = context;
    const struct mk_recipe *recipe = making->task->body;
    MK_TRY(mk_recipe_apply(recipe, making->task->bytes, description, error));
    return mk_sample_experts(description, recipe->first, recipe->end, &making->checksum, error);
}

static moekit_status make_layer(struct server *server, struct task *task, moekit_error *error) {
    struct mk_recipe *recipe = task->body;
    int32_t serial = task->order.serial;
    MK_TRY(mk_check_range("a recipe's size", task->bytes, sizeof *recipe, INT64_MAX, error));
    MK_TRY(mk_check_range("a layer's serial", serial, server->serials + 1, INT32_MAX - 1, error));
    moekit_layer **layers = realloc(server->layers, (serial + 1) * sizeof(moekit_layer *));
    if (!layers) return mk_fail_memory(error, "the list of layers");
    server->layers = layers;
    while (server->serials < serial) layers[++server->serials] = NULL;

    moekit_options options = server->options;
    options.precision = recipe->precision;
    options.quantize = recipe->quantize;
    recipe->isa[MK_NAME_BYTES - 1] = '\0';
    MK_TRY(choose_isa(server, recipe->isa, &options.isa, error));
    struct making making = {.task = task};
    MK_TRY(mk_model_layer_adapted(server->model, recipe->index, &options, adapt, &making,
                                  &layers[serial], error));
    layers[serial]->routed.reads_floats |= recipe->sends_floats;
    struct mk_layer_facts facts = mk_layer_facts(layers[serial], making.checksum);
    MK_TRY(begin_reply(task, sizeof facts, error));
    memcpy(mk_reply_body(task->reply), &facts, sizeof facts);
    return MOEKIT_OK;
}

static moekit_status list_resident(struct task *task, moekit_error *error) {
    struct mk_shard shard = task->layer->shard;
    MK_TRY(begin_reply(task, task->layer->info.experts, error));
    bool *resident = mk_reply_body(task->reply);
    MK_TRY(moekit_layer_resident(task->layer, resident, error));
    memmove(resident, resident + shard.first, shard.end - shard.first);
    task->reply->bytes = (int64_t)sizeof(struct mk_reply) + shard.end - shard.first;
    return MOEKIT_OK;
}

static void carve_round(void *object, struct mk_arena *arena) {
    struct mk_round *round = object;
    mk_traffic_take(round->traffic, arena);
    mk_round_carve_for_server(round, arena);
}

/* The server's round has one peer, the leader. It works in the two messages themselves. */
static moekit_status run_experts(struct server *server, struct task *task, moekit_error *error) {
    const struct mk_order *order = &task->order;
    MK_TRY(mk_check_range("top_k", order->top_k, 1, MOEKIT_MAX_TOP_K, error));
    struct mk_traffic traffic = {.peers = 1};
    struct mk_round round = {.traffic = &traffic,
                             .layer = task->layer,
                             .threads = task->layer->settings.threads,
                             .top_k = order->top_k,
                             .capacity = order->tokens,
                             .own = {.top_k = order->top_k}};
    int64_t sum_bytes = 0;
    MK_TRY(mk_round_check_tokens(&round, task->body, task->bytes, &sum_bytes, error));
    MK_TRY(mk_pages_carve(&server->round, carve_round, &round, error));
    MK_TRY(begin_reply(task, sum_bytes, error));
    traffic.tokens_in[0] = order->tokens;
    round.buffers[MK_TOKENS_IN] = task->body;
    round.buffers[MK_SUMS_OUT] = mk_reply_body(task->reply);
    if (order->overlaps) mk_link_overlap(server->link, true);
    moekit_status status = mk_round_serve(&round, server->workspace, error);
    if (order->overlaps) mk_link_overlap(server->link, false);
    return status;
}

static moekit_status run_matmul(struct server *server, struct task *task, moekit_error *error) {
    const moekit_layer_info *info = &task->layer->info;
    const int64_t *offsets = task->body;
    bool down = task->order.projection == MOEKIT_DOWN;
    int64_t x_bytes = (down ? info->intermediate_size : info->hidden) * (int64_t)sizeof(float);
    int64_t y_bytes = (down ? info->hidden : info->intermediate_size) * (int64_t)sizeof(float);
    int64_t all_x_bytes = task->bytes - (info->experts + 1) * (int64_t)sizeof *offsets;
    MK_TRY(mk_check_range("the size of a matmul's rows", all_x_bytes, 0, INT64_MAX, error));
    int64_t rows = offsets[info->experts];
    MK_TRY(mk_check_equal("a matmul's last offset", rows, "its number of rows",
                          all_x_bytes / x_bytes, error));
    MK_TRY(begin_reply(task, rows * y_bytes, error));
    return (task->order.raw ? moekit_grouped_matmul_raw : moekit_grouped_matmul)(
        task->layer, server->workspace, task->order.projection,
        (const float *)(offsets + info->experts + 1), offsets, mk_reply_body(task->reply), error);
}

static moekit_status carry_out(struct server *server, struct task *task, moekit_error *error) {
    if (task->order.kind == MK_ORDER_MAKE) return make_layer(server, task, error);
    if (!task->layer) return mk_fail(error, MOEKIT_ERR_ARGUMENT, "it has no such layer");
    switch (task->order.kind) {
    case MK_ORDER_LOAD:
        MK_TRY(moekit_layer_load(task->layer, error));
        return begin_reply(task, 0, error);
    case MK_ORDER_RESIDENT: return list_resident(task, error);
    case MK_ORDER_EXPERTS: return run_experts(server, task, error);
    case MK_ORDER_MATMUL: return run_matmul(server, task, error);
    default: return mk_fail(error, MOEKIT_ERR_ARGUMENT, "it does not know that order");
    }
}

static moekit_status answer(struct server *server, struct mk_message *message,
                            moekit_error *error) {
    struct task task = {.body = mk_order_body(message),
                        .bytes = message->bytes - (int64_t)sizeof task.order};
    MK_TRY(mk_check_range("an order's size", task.bytes, 0, INT64_MAX, error));
    memcpy(&task.order, message->data, sizeof task.order);
    int32_t serial = task.order.serial;
    if (serial > 0 && serial <= server->serials) task.layer = server->layers[serial];
    if (task.order.kind == MK_ORDER_FREE) {
        moekit_layer_free(task.layer);
        if (task.layer) server->layers[serial] = NULL;
        return MOEKIT_OK;
    }
    moekit_error cause = {0};
    struct mk_reply reply = {.failed = carry_out(server, &task, &cause) != MOEKIT_OK};
    if (reply.failed) {
        free(task.reply);
        MK_TRY(begin_reply(&task, sizeof cause, error));
        memcpy(mk_reply_body(task.reply), &cause, sizeof cause);
    }
    moekit_cache_count(server->options.cache, &server->counters);
    reply.streams = server->counters.expert_bytes > server->counters.budget;
    memcpy(task.reply->data, &reply, sizeof reply);
    return mk_link_send(server->link, 0, task.reply, error);
}

static const char *fastest_isa(void) {
    int last = 0;
    while (moekit_isa_name(last + 1)) last++;
    return moekit_isa_name(last);
}

static moekit_status join(struct server *server, int64_t memory, moekit_error *error) {
    if (mk_link_endpoint(server->link)->rank == 0)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "rank 0 leads, and cannot serve: start a program there that uses the model");
    MK_TRY(mk_check_range("memory", memory, 0, INT64_MAX, error));
    struct mk_greeting greeting = mk_own_greeting(server->link);
    greeting.memory = memory;
    if (server->unequal_bits)
        snprintf(greeting.own_isa, sizeof greeting.own_isa, "%s",
                 server->options.isa ? server->options.isa : fastest_isa());
    struct mk_message *message = mk_message_create(sizeof greeting);
    if (message) memcpy(message->data, &greeting, sizeof greeting);
    MK_TRY(mk_link_send(server->link, 0, message, error));

    struct mk_welcome welcome = {0};
    MK_TRY(mk_link_receive(server->link, 0, &message, error));
    if (message && message->bytes == sizeof welcome)
        memcpy(&welcome, message->data, sizeof welcome);
    free(message);
    if (welcome.cpu_sharers < 1) return mk_fail(error, MOEKIT_ERR_IO, "rank 0 does not lead");
    mk_link_set_timeout(server->link, welcome.timeout);
    if (!server->options.threads && !getenv("OMP_NUM_THREADS"))
        server->options.threads = mk_max(1, mk_default_threads() / welcome.cpu_sharers);
    moekit_cache_options cache = moekit_default_cache_options();
    cache.memory = welcome.budget;
    MK_TRY(moekit_cache_create(&cache, &server->options.cache, error));
    return moekit_workspace_create(&server->workspace, error);
}

static moekit_status run(struct server *server, int64_t memory, moekit_error *error) {
    MK_TRY(join(server, memory, error));
    for (;;) {
        struct mk_message *message = NULL;
        MK_TRY(mk_link_receive(server->link, 0, &message, error));
        if (!message) return mk_link_close(server->link, error);
        moekit_status status = answer(server, message, error);
        free(message);
        MK_TRY(status);
    }
}

moekit_status mk_serve(struct mk_link *link, moekit_model *model,
                       const moekit_cluster_options *options, const moekit_options *layer_options,
                       moekit_cache_counters *counters, moekit_error *error) {
    if (layer_options->device || layer_options->cluster)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "a server takes no device and no cluster");
    struct server server = {link, model, *layer_options, options->unequal_bits,
                            .counters = moekit_default_cache_counters()};
    server.options.cache = NULL;
    moekit_status status = run(&server, options->memory, error);
    for (int32_t serial = 1; serial <= server.serials; serial++)
        moekit_layer_free(server.layers[serial]);
    free(server.layers);
    mk_pages_free(&server.round);
    moekit_workspace_free(server.workspace);
    moekit_cache_free(server.options.cache);
    *counters = server.counters;
    return status;
}

moekit_status moekit_cluster_serve(moekit_model *model, const moekit_cluster_options *options,
                                   const moekit_options *layer_options, moekit_error *error) {
    MK_REQUIRE(model, error);
    moekit_cluster_options given = moekit_default_cluster_options();
    moekit_options for_layers = moekit_default_options();
    if (options)
        MK_TRY(mk_sized_read(&given, sizeof given, options, "the cluster's options", error));
    if (layer_options)
        MK_TRY(mk_sized_read(&for_layers, sizeof for_layers, layer_options, "options", error));
    struct mk_link *link = NULL;
    MK_TRY(mk_link_open(&given, &link, error));
    moekit_status status =
        mk_serve(link, model, &given, &for_layers, &(moekit_cache_counters){0}, error);
    mk_link_free(link);
    return status;
}
