/* Residual streams: the steps between their matmuls. See residual/gated.c and sinkhorn.c. */

/* Every thread must call it. `weight` may be NULL, and `out` may be `x`. A thread reads only the
 * elements that FOR_BLOCK gives it, so it may just have written them. */
INLINE void write_rms_norm(LOCAL float *room, GLOBAL const float *x, GLOBAL const float *weight,
                           int count, float epsilon, GLOBAL float *out) {
    float sum = 0;
    FOR_BLOCK(i, count) sum = fma(x[i], x[i], sum);
    float mean = block_sum(room, sum) / (float)count + epsilon;
    float inverse = mean == 0 ? 0 : 1 / sqrt(mean);
    FOR_BLOCK(i, count) out[i] = x[i] * inverse * (weight ? weight[i] : 1);
}

/* A block for each run of each token. */
KERNEL norm_streams(struct mk_gpu_norm a, ARRAY(streams), ARRAY(weight), ARRAY(normed)) {
    SHARED float room[MK_GPU_THREADS];
    OPEN(const float, streams);
    OPEN(const float, weight);
    OPEN(float, normed);
    int width = a.runs * a.length, at = block_index() % a.runs * a.length;
    int64_t token = block_index() / a.runs;
    normed += token * a.columns;
    FOR_BLOCK(i, at ? 0 : a.columns - width) normed[width + i] = 0;
    write_rms_norm(room, streams + token * width + at, weight ? weight + at : weight, a.length,
                   a.epsilon, normed + at);
}

/* Gated: the mean of the gated streams. A block for each token. */
KERNEL average_streams(struct mk_gpu_streams a, ARRAY(gated), ARRAY(x)) {
    OPEN(const float, gated);
    OPEN(float, x);
    int64_t token = block_index();
    FOR_BLOCK(i, a.hidden) {
        float sum = 0;
        for (int s = 0; s < a.streams; s++) sum += gated[(token * a.streams + s) * a.hidden + i];
        x[token * a.hidden + i] = sum / (float)a.streams;
    }
}

INLINE void balance_line(LOCAL float *line, int size, int along, float epsilon) {
    float sum = 0;
    for (int i = 0; i < size; i++) sum += line[i * along];
    for (int i = 0; i < size; i++) line[i * along] /= sum + epsilon;
}

/* Sinkhorn: turns the matmul in `gates` into the gates, and mixes the streams into x. `carried`
 * may stand in for pre. A block for each token. */
KERNEL mix_streams(struct mk_gpu_streams a, ARRAY(streams), ARRAY(carried), ARRAY(scale),
                   ARRAY(base), ARRAY(weight), ARRAY(gates), ARRAY(x)) {
    SHARED float room[MK_GPU_THREADS];
    SHARED float own[MK_GPU_MAX_STREAMS * (MK_GPU_MAX_STREAMS + 2)];
    OPEN(const float, streams);
    OPEN(const float, carried);
    OPEN(const float, scale);
    OPEN(const float, base);
    OPEN(const float, weight);
    OPEN(float, gates);
    OPEN(float, x);
    int64_t token = block_index();
    int size = a.streams;
    float epsilon = a.sinkhorn_epsilon;
    gates += token * a.gates;
    x += token * a.hidden;
    FOR_BLOCK(i, a.gates) {
        float value = gates[i] * scale[min(i / size, 2)] + base[i];
        own[i] = i < size ? sigmoid(value) + epsilon : i < 2 * size ? 2 * sigmoid(value) : value;
    }
    block_barrier();
    LOCAL float *matrix = own + 2 * size;
    FOR_BLOCK(i, size) {
        LOCAL float *row = matrix + i * size;
        float most = LOWEST;
        for (int j = 0; j < size; j++) most = fmax(most, row[j]);
        for (int j = 0; j < size; j++) row[j] = exp(row[j] - most);
        balance_line(row, size, 1, 0);
        for (int j = 0; j < size; j++) row[j] += epsilon;
    }
    block_barrier();
    for (int turn = 1; turn < 2 * a.iterations; turn++) { /* columns first, then in turn */
        int along = turn % 2 ? size : 1, across = turn % 2 ? 1 : size;
        FOR_BLOCK(i, size) balance_line(matrix + i * across, size, along, epsilon);
        block_barrier();
    }
    FOR_BLOCK(i, a.gates) gates[i] = own[i];
    FOR_BLOCK(i, a.hidden) {
        float sum = 0;
        for (int s = 0; s < size; s++)
            sum = fma(carried ? carried[token * size + s] : own[s],
                      streams[(token * size + s) * a.hidden + i], sum);
        x[i] = sum;
    }
    write_rms_norm(room, x, weight, a.hidden, a.epsilon, x);
}

/* Adds one column of the layer's output to a token's streams. */
INLINE void inject_column(const struct mk_gpu_streams *a, GLOBAL const float *gates, float y,
                          GLOBAL float *column) {
    float before[MK_GPU_MAX_STREAMS];
    for (int s = 0; a->sinkhorn && s < a->streams; s++) before[s] = column[s * a->hidden];
    for (int j = 0; j < a->streams; j++) {
        float sum =
            a->sinkhorn ? gates[a->streams + j] * y : fma(gates[j], y, column[j * a->hidden]);
        for (int s = 0; a->sinkhorn && s < a->streams; s++)
            sum = fma(gates[(2 + s) * a->streams + j], before[s], sum);
        column[j * a->hidden] = sum;
    }
}
