/* The Sinkhorn residual. One matmul of all streams R gives pre, post and a matrix C, whose rows and
 * columns are then normalised in turn to sum to 1:
 *
 *     x    = the RMS norm of (the sum of pre[i] R[i])
 *     R[j] = post[j] layer(x) + the sum of C[i, j] R[i] */
#include "base/vectors.h"
#include "ops/norm.h"
#include "residual/residual.h"
#include "threads/parallel.h"

struct job {
    const struct mk_residual_read *read;
    float *normed;
};

static void carve(void *object, struct mk_arena *arena) {
    struct job *job = object;
    job->normed = MK_TAKE(arena, float, job->read->tokens *mk_streams_size(job->read->residual));
}

static void norm_tokens(const void *context, struct mk_range tokens) {
    const struct job *job = context;
    const moekit_residual *residual = job->read->residual;
    int64_t width = mk_streams_size(residual);
    for (int64_t at = tokens.begin * width; at < tokens.end * width; at += width)
        mk_rms_norm(job->read->streams + at, NULL, width, residual->spec.epsilon, job->normed + at);
}

/* Divides each row, or each column, of a square matrix by its sum. Those are `across` apart, and
 * their values are `along` apart. */
static void balance(float *matrix, int64_t size, int64_t across, int64_t along, float epsilon) {
    for (float *line = matrix; line < matrix + size * across; line += across) {
        float sum = 0;
        for (int64_t i = 0; i < size; i++) sum += line[i * along];
        for (int64_t i = 0; i < size; i++) line[i * along] /= sum + epsilon;
    }
}

static void finish_gates(const moekit_residual *residual, float *gates) {
    int64_t streams = residual->info.streams;
    float epsilon = residual->spec.sinkhorn_epsilon;
    for (int64_t i = 0; i < residual->info.gates; i++)
        gates[i] = gates[i] * residual->vectors[MK_RESIDUAL_MIX_SCALE][mk_min(i / streams, 2)] +
                   residual->vectors[MK_RESIDUAL_MIX_BASE][i];
    float *matrix = gates + 2 * streams;
    for (int64_t i = 0; i < streams; i++) {
        gates[i] = mk_sigmoid(gates[i]) + epsilon;
        gates[streams + i] = 2 * mk_sigmoid(gates[streams + i]);
        mk_softmax(matrix + i * streams, streams);
    }
    for (int64_t i = 0; i < streams * streams; i++) matrix[i] += epsilon;
    for (int64_t round = 0; round < residual->spec.iterations; round++) {
        if (round > 0) balance(matrix, streams, streams, 1, epsilon);
        balance(matrix, streams, 1, streams, epsilon);
    }
}

static void mix_tokens(const void *context, struct mk_range tokens) {
    const struct mk_residual_read *read = context;
    const moekit_residual *residual = read->residual;
    const moekit_residual_info *info = &residual->info;
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        float *gates = read->gates + t * info->gates;
        finish_gates(residual, gates);
        const float *pre = read->carried ? read->carried + t * info->streams : gates;
        float *x = read->x + t * info->hidden;
        memset(x, 0, info->hidden * sizeof *x);
        for (int64_t i = 0; i < info->streams; i++)
            mk_add_scaled(x, pre[i], read->streams + (t * info->streams + i) * info->hidden,
                          info->hidden);
        mk_rms_norm(x, residual->vectors[MK_RESIDUAL_NORM], info->hidden, residual->spec.epsilon,
                    x);
    }
}

static moekit_status read_tokens(const struct mk_residual_read *read, moekit_error *error) {
    const moekit_residual *residual = read->residual;
    struct job job = {.read = read};
    MK_TRY(mk_pages_carve(&read->workspace->scratch[MK_SCRATCH_RESIDUAL], carve, &job, error));
    mk_parallel(read->threads, read->tokens, norm_tokens, &job);
    MK_TRY(mk_matmul(&residual->settings, read->workspace,
                     &residual->store.weights[MK_RESIDUAL_MIX], job.normed, read->tokens,
                     read->gates, error));
    mk_parallel(read->threads, read->tokens, mix_tokens, read);
    return MOEKIT_OK;
}

static void write_token(const moekit_residual_info *info, const float *y, const float *gates,
                        float *streams) {
    enum { RUN = 128 };
    const float *post = gates + info->streams;
    const float *matrix = post + info->streams;
    float mixed[MOEKIT_MAX_STREAMS][RUN];
    for (int64_t at = 0; at < info->hidden; at += RUN) {
        int64_t count = mk_min(RUN, info->hidden - at);
        for (int64_t j = 0; j < info->streams; j++) {
            for (int64_t k = 0; k < count; k++) mixed[j][k] = post[j] * y[at + k];
            for (int64_t i = 0; i < info->streams; i++)
                mk_add_scaled(mixed[j], matrix[i * info->streams + j],
                              streams + i * info->hidden + at, count);
        }
        for (int64_t j = 0; j < info->streams; j++)
            memcpy(streams + j * info->hidden + at, mixed[j], count * sizeof(float));
    }
}

const struct mk_residual_rule mk_sinkhorn_rule = {read_tokens, write_token};
