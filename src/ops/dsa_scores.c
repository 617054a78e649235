/* The scores of DeepSeek Sparse Attention. The queries are packed as a matrix and the keys take the
 * place of tokens, so the experts' kernels do the work. */
#include "base/sized.h"
#include "format/format.h"
#include "options/settings.h"
#include "options/workspace.h"
#include "threads/parallel.h"
#include <moekit/ops.h>

struct job {
    struct mk_settings settings;
    moekit_dsa_query query;
    const float *keys;
    int64_t count;
    float *scores;
    struct mk_packed queries;
    float *head_weights; /* scaled, and padded to whole panels */
    float *padded;       /* for each thread, a batch of keys padded to whole K-blocks */
    int64_t stride;
};

static void carve(void *object, struct mk_arena *arena) {
    struct job *job = object;
    struct mk_pack_request request = {.layout = mk_format(MOEKIT_F32)->layout,
                                      .rows = mk_round_up(job->query.heads, MK_PANEL),
                                      .columns = job->query.head_dim};
    request.layout.group = request.columns;
    mk_packed_place(&job->queries, &request, arena);
    job->stride = job->queries.kblocks * MK_KBLOCK;
    job->head_weights = MK_TAKE(arena, float, request.rows);
    job->padded = MK_TAKE(arena, float, job->stride *MK_MAX_TOKENS * job->settings.threads);
}

static float *pad(const struct job *job, const float *row, float *padded) {
    memset(padded, 0, job->stride * sizeof(float));
    return row ? memcpy(padded, row, job->query.head_dim * sizeof(float)) : padded;
}

static void pack_queries(const struct job *job) {
    const moekit_dsa_query *query = &job->query;
    float scale = (float)(1 / sqrt((double)(query->head_dim * query->heads)));
    for (int64_t head = 0; head < job->queries.rows; head++) {
        bool real = head < query->heads;
        float *row = pad(job, real ? query->queries + head * query->head_dim : NULL, job->padded);
        mk_pack_row(&job->queries, head, &(struct mk_row){.codes = (uint8_t *)row}, NULL);
        job->head_weights[head] = real ? query->head_weights[head] * scale : 0;
    }
}

static void score_batch(const struct job *job, int64_t first, int64_t count, int thread) {
    /* The kernel reads several keys at once, a pattern that the hardware prefetcher does not
     * follow. */
    for (int64_t i = 0; i < count * job->query.head_dim; i += MK_CACHE_LINE / sizeof(float))
        __builtin_prefetch(job->keys + first * job->query.head_dim + i);
    const void *keys[MK_MAX_TOKENS];
    for (int64_t t = 0; t < count; t++) {
        keys[t] = job->keys + (first + t) * job->query.head_dim;
        if (job->stride != job->query.head_dim)
            keys[t] = pad(job, keys[t],
                          job->padded + ((int64_t)thread * MK_MAX_TOKENS + t) * job->stride);
    }
    _Alignas(MK_CACHE_LINE) mk_panel_sums dots[MK_MAX_TOKENS];
    mk_panel_sums totals[MK_MAX_TOKENS] = {{0}};
    for (int64_t panel = 0; panel < job->queries.panels; panel++) {
        job->settings.kernels.floating.run(&job->queries, panel, keys, count, dots);
        const float *weights = job->head_weights + panel * MK_PANEL;
        for (int64_t t = 0; t < count; t++) {
#pragma omp simd
            for (int i = 0; i < MK_PANEL; i++)
                totals[t][i] += weights[i] * (dots[t][i] < 0 ? 0 : dots[t][i]);
        }
    }
    for (int64_t t = 0; t < count; t++) {
        float score = 0;
        for (int i = 0; i < MK_PANEL; i++) score += totals[t][i];
        job->scores[first + t] = score;
    }
}

static void score_batches(const void *context, struct mk_range batches) {
    const struct job *job = context;
    for (int64_t first = batches.begin * MK_MAX_TOKENS; first < batches.end * MK_MAX_TOKENS;
         first += MK_MAX_TOKENS)
        score_batch(job, first, mk_min(MK_MAX_TOKENS, job->count - first), batches.thread);
}

static void score_reference(const struct job *job) {
    const moekit_dsa_query *query = &job->query;
    for (int64_t t = 0; t < job->count; t++) {
        double score = 0;
        for (int64_t head = 0; head < query->heads; head++) {
            double dot = 0;
            for (int64_t i = 0; i < query->head_dim; i++)
                dot += (double)query->queries[head * query->head_dim + i] *
                       job->keys[t * query->head_dim + i];
            score +=
                query->head_weights[head] * (dot < 0 ? 0 : dot) / sqrt((double)query->head_dim);
        }
        job->scores[t] = (float)(score / sqrt((double)query->heads));
    }
}

static moekit_status check_query(const moekit_dsa_query *query, int64_t head_dim,
                                 moekit_error *error) {
    MK_TRY(mk_check_range("the number of heads", query->heads, 1, MOEKIT_MAX_DIMENSION, error));
    MK_TRY(mk_check_range("head_dim", query->head_dim, 1, MOEKIT_MAX_DIMENSION, error));
    MK_TRY(mk_check_equal("the keys' width", head_dim, "the queries' head_dim", query->head_dim,
                          error));
    MK_TRY(mk_check_equal("the number of head weights", query->head_weight_count,
                          "the number of heads", query->heads, error));
    MK_REQUIRE(query->queries, error);
    MK_REQUIRE(query->head_weights, error);
    return mk_check_finite("head weight", query->head_weights, query->heads, error);
}

moekit_status moekit_dsa_scores(const moekit_options *options, moekit_workspace *workspace,
                                const moekit_dsa_query *query, const float *keys, int64_t count,
                                int64_t head_dim, float *scores, moekit_error *error) {
    struct job job = {.keys = keys, .count = count, .scores = scores};
    MK_TRY(mk_settings_init(&job.settings, options, error));
    MK_TRY(mk_sized_read(&job.query, sizeof job.query, query, "query", error));
    MK_TRY(check_query(&job.query, head_dim, error));
    MK_TRY(mk_check_tokens(count, error));
    MK_REQUIRE(workspace, error);
    MK_REQUIRE_IF(count, keys, error);
    MK_REQUIRE_IF(count, scores, error);
    job.settings.threads = mk_workspace_threads(workspace, job.settings.threads);
    if (job.settings.precision == MOEKIT_PRECISION_REFERENCE) {
        score_reference(&job);
    } else {
        MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_MATMUL], carve, &job, error));
        pack_queries(&job);
        mk_parallel(job.settings.threads, mk_ceil_div(count, MK_MAX_TOKENS), score_batches, &job);
    }
    return mk_check_finite("the score of key", scores, count, error);
}
