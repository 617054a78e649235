/* The GEMV, for a few tokens. A block makes one panel of one result.
 *
 * A thread takes a patch of 4 rows by one K-block, with a 16-byte load from each plane. A warp thus
 * reads a run of 8 K-blocks, 512 contiguous bytes a plane. Nothing is sorted. */

enum { PATCHES = MK_PANEL / PATCH, SPAN_QUADS = MK_QUADS / 2 };

/* Where a thread works. */
struct patch {
    GLOBAL const uint8_t *weights;
    GLOBAL const float *floats; /* the token's row */
    GLOBAL const struct mk_gpu_int8_kblock *kblocks;
    int panel, row, kblock;
};

INLINE void load_inputs(GLOBAL const struct mk_gpu_matrix *m, struct patch p, int quad, float *x) {
    int column = p.kblock * MK_KBLOCK + quad * MK_QUAD;
    uint32_t words[MK_QUAD];
    if (m->order) {
        split_words(*(GLOBAL const uint4 *)(p.weights + m->order + 4 * column), words);
        UNROLL for (int c = 0; c < MK_QUAD; c++) x[c] = (int)words[c] < 0 ? 0 : p.floats[words[c]];
    } else {
        split_words(*(GLOBAL const uint4 *)(p.floats + column), words);
        UNROLL for (int c = 0; c < MK_QUAD; c++) x[c] = as_float(words[c]);
    }
}

INLINE void add_int8_patch(GLOBAL const struct mk_gpu_matrix *m, bool four_bits, struct patch p,
                           float *sums) {
    int bits = four_bits ? 4 : m->bits;
    uint32_t words[MK_QUADS][PATCH] = {{0}};
    fetch_codes(kblock_codes(p.weights, m, p.panel, p.kblock), m->plane_stride, bits, p.row, PATCH,
                words);
    GLOBAL const uint4 *kblock = (GLOBAL const uint4 *)(p.kblocks + p.kblock);
    uint32_t x[MK_QUADS + 4]; /* a struct mk_gpu_int8_kblock */
    UNROLL for (int i = 0; i < 3; i++) split_words(kblock[i], x + 4 * i);
    struct terms terms[2];
    load_kblock_terms(p.weights, m, four_bits, p.panel, p.kblock, p.row, PATCH, terms);
    /* The minimums go first, which frees their registers. */
    UNROLL for (int i = 0; i < 2 * PATCH; i++) {
        int r = i / 2, span = i % 2;
        sums[r] = fma(terms[span].minimums[r], as_float(x[MK_QUADS + 2 + span]), sums[r]);
    }
    UNROLL for (int r = 0; r < PATCH; r++) {
        uint32_t quads[MK_QUADS];
        unpack_codes(m, bits, words, r, quads);
        UNROLL for (int span = 0; span < 2; span++) {
            float x_scale = as_float(x[MK_QUADS + span]);
            int dot = 0;
            UNROLL for (int q = span * SPAN_QUADS; q < (span + 1) * SPAN_QUADS; q++) {
                dot = add_byte_products(quads[q], x[q], dot);
            }
            sums[r] = fma(terms[span].scales[r], x_scale * (float)dot, sums[r]);
        }
    }
}

/* Integer weights against floats, a row at a time. */
INLINE void add_decoded_patch(GLOBAL const struct mk_gpu_matrix *m, struct patch p, float *sums) {
    float x[MK_KBLOCK];
    UNROLL for (int q = 0; q < MK_QUADS; q++) load_inputs(m, p, q, x + q * MK_QUAD);
    NO_UNROLL for (int r = 0; r < PATCH; r++) {
        float values[MK_KBLOCK], dot = 0;
        decode_kblock(p.weights, m, true, p.panel * MK_PANEL + p.row + r, p.kblock, values);
        UNROLL for (int i = 0; i < MK_KBLOCK; i++) dot = fma(values[i], x[i], dot);
        UNROLL for (int i = 0; i < PATCH; i++) sums[i] += i == r ? dot : 0;
    }
}

INLINE void add_float_patch(GLOBAL const struct mk_gpu_matrix *m, int kind, struct patch p,
                            float *sums) {
    GLOBAL const uint8_t *kblock = kblock_codes(p.weights, m, p.panel, p.kblock);
    NO_UNROLL for (int span = 0; span < 2; span++, kblock += 2 * m->plane_stride) {
        /* The inputs come first, so that no branch parts the loads of weights. */
        float x[MK_GPU_SPAN], dots[PATCH] = {0};
        UNROLL for (int q = 0; q < SPAN_QUADS; q++) {
            load_inputs(m, p, span * SPAN_QUADS + q, x + q * MK_QUAD);
        }
        UNROLL for (int q = 0; q < SPAN_QUADS; q++) {
            float values[MK_QUAD][PATCH];
            load_floats(kblock, m->plane_stride, kind, q, p.row, PATCH, values);
            UNROLL for (int i = 0; i < PATCH * MK_QUAD; i++) {
                int r = i / MK_QUAD, c = i % MK_QUAD;
                dots[r] = fma(values[c][r], x[q * MK_QUAD + c], dots[r]);
            }
        }
        struct terms terms;
        load_terms(p.weights, m, p.panel, p.kblock * MK_KBLOCK + span * MK_GPU_SPAN, p.row, PATCH,
                   &terms);
        UNROLL for (int r = 0; r < PATCH; r++) sums[r] = fma(terms.scales[r], dots[r], sums[r]);
    }
}

/* This thread's share of a panel: from p.kblock on, every `stride` K-blocks. */
INLINE void add_patches(bool four_bits, GLOBAL const struct mk_gpu_matrix *m, bool int8,
                        struct patch p, int stride, float *sums) {
#define EACH_KBLOCK(call) NO_UNROLL for (; p.kblock < m->kblocks; p.kblock += stride) call
#define FLOATS(kind) EACH_KBLOCK(add_float_patch(m, kind, p, sums))
    if (four_bits) {
        EACH_KBLOCK(add_int8_patch(m, true, p, sums));
    } else if (!is_integer(m)) {
        FOR_FLOAT_KIND(m->values, FLOATS);
    } else if (!int8 || m->order) {
        EACH_KBLOCK(add_decoded_patch(m, p, sums));
    } else {
        EACH_KBLOCK(add_int8_patch(m, false, p, sums));
    }
}

/* `four_bits` is a constant: every matrix has codes of 4 bits, in groups of whole K-blocks, and the
 * rows are int8. */
INLINE void multiply_panel(bool four_bits, struct mk_gpu_matmul a, GLOBAL const uint8_t *weights,
                           GLOBAL const float *floats,
                           GLOBAL const struct mk_gpu_int8_kblock *narrow, GLOBAL float *out,
                           GLOBAL float *more_out, GLOBAL const float *factors,
                           GLOBAL const int32_t *ids, GLOBAL const float *routing_weights,
                           GLOBAL const float *shared_logits, LOCAL float *room,
                           LOCAL float *activated) {
    bool plain = !four_bits && a.mode == MK_GPU_PLAIN, sums_down = a.mode == MK_GPU_DOWN_SUM;
    int item = block_index() / a.row_blocks, panel = block_index() % a.row_blocks;
    int token = plain || sums_down ? item : item / a.requests.per_token;
    bool second = plain && panel >= a.first.row_blocks;
    if (second) panel -= a.first.row_blocks;

    /* A job is a warp's part of one matrix: gate or up, or the down of one slot. */
    LOCAL float *totals = room + thread_index(); /* not in registers, which the loops need */
    UNROLL for (int r = 0; r < PATCH; r++) totals[r * MK_GPU_THREADS] = 0;
    int jobs = sums_down ? a.requests.per_token * a.parts : MK_GPU_WARPS;
    NO_UNROLL for (int job = warp_index(); job < jobs; job += MK_GPU_WARPS) {
        int which = job / a.parts, part = job % a.parts;
        int expert = plain ? 0
                           : slot_expert(a.requests, ids, token,
                                         sums_down ? which : item % a.requests.per_token);
        UNROLL for (int r = 0; r < PATCH; r++) {
            if (expert == WRONG_ID) totals[r * MK_GPU_THREADS] = NOT_A_NUMBER;
        }
        if (expert < 0) continue;
        int index = plain ? (second ? a.second.matrix : a.first.matrix)
                          : expert * MK_GPU_PROJECTIONS + (sums_down ? MK_GPU_DOWN : which);
        GLOBAL const struct mk_gpu_matrix *m = matrix_at(weights, index);
        if (panel * MK_PANEL >= m->rows) continue;
        int64_t input = (int64_t)(sums_down ? token * a.requests.per_token + which : token);
        struct patch p = {weights,
                          floats + input * a.input_kblocks * MK_KBLOCK,
                          narrow + input * a.input_kblocks,
                          panel,
                          lane_index() % PATCHES * PATCH,
                          part * MK_GPU_RUN_KBLOCKS + lane_index() / PATCHES};
        float sums[PATCH] = {0};
        add_patches(four_bits, m, a.narrow == MK_GPU_INT8, p, a.parts * MK_GPU_RUN_KBLOCKS, sums);
        float weight = sums_down ? slot_weight(a.requests, routing_weights, shared_logits, token,
                                               job / a.parts)
                                 : 1;
        UNROLL for (int r = 0; r < PATCH; r++) {
            float bias = job % a.parts == 0 && lane_index() < PATCHES
                             ? row_bias(weights, m, panel * MK_PANEL + p.row + r)
                             : 0;
            totals[r * MK_GPU_THREADS] =
                fma(weight, fma(sums[r], m->factor, bias), totals[r * MK_GPU_THREADS]);
        }
    }
    UNROLL for (int r = 0; r < PATCH; r++) {
        post_lanes(false, room + r * MK_GPU_THREADS, PATCHES, totals[r * MK_GPU_THREADS]);
    }
    block_barrier();

    int expert = plain || sums_down
                     ? EMPTY_SLOT
                     : slot_expert(a.requests, ids, token, item % a.requests.per_token);
    int rows = expert < 0 ? 0 : expert_rows(weights, expert);
    bool activates = panel * MK_PANEL < ceil_div(rows, MK_KBLOCK) * MK_KBLOCK;
    if (thread_index() < MK_PANEL) {
        int row = panel * MK_PANEL + thread_index(), lane = thread_index() / PATCH;
        LOCAL const float *posted = room + thread_index() % PATCH * MK_GPU_THREADS;
        float low = collect_lanes(false, posted, PATCHES, lane, 0, MK_GPU_THREADS / 2);
        float high =
            collect_lanes(false, posted, PATCHES, lane, MK_GPU_THREADS / 2, MK_GPU_THREADS);
        if (plain) {
            struct mk_gpu_target target = a.first;
            if (second) target = a.second;
            write_plain(target, matrix_at(weights, target.matrix)->rows, factors, token, row,
                        low + high, second ? more_out : out);
        } else if (sums_down && row < a.columns) {
            store_typed((GLOBAL uint8_t *)out, a.sums_type, (int64_t)token * a.columns + row,
                        factors[token] + (low + high));
        } else if (activates) {
            float h = row < rows ? activate(&a, factors, item, low, high) : 0;
            out[(int64_t)item * a.columns + row] = activated[thread_index()] = h;
        }
    }
    block_barrier();
    if (activates && a.narrow == MK_GPU_INT8 && thread_index() == 0) {
        float values[MK_GPU_SPAN];
        UNROLL for (int i = 0; i < MK_GPU_SPAN; i++) values[i] = activated[i];
        write_int8_span((GLOBAL struct mk_gpu_int8_kblock *)more_out +
                            (int64_t)item * a.columns / MK_KBLOCK,
                        panel, values);
    }
}

/* A block for each panel of each token, or of each request for gate and up. `factors` is the
 * tokens' starting sums for down. */
#define GEMV_KERNEL(name, four_bits, blocks)                                                       \
    KERNEL_FOR(blocks)                                                                             \
    name(struct mk_gpu_matmul a, MATMUL_ARRAYS, ARRAY(ids), ARRAY(routing_weights),                \
         ARRAY(shared_logits)) {                                                                   \
        SHARED float room[PATCH * MK_GPU_THREADS];                                                 \
        SHARED float activated[MK_PANEL];                                                          \
        OPEN(const uint8_t, weights);                                                              \
        OPEN(const float, floats);                                                                 \
        OPEN(const struct mk_gpu_int8_kblock, narrow);                                             \
        OPEN(float, out);                                                                          \
        OPEN(float, more_out);                                                                     \
        OPEN(const float, factors);                                                                \
        OPEN(const int32_t, ids);                                                                  \
        OPEN(const float, routing_weights);                                                        \
        OPEN(const float, shared_logits);                                                          \
        multiply_panel(four_bits, a, weights, floats, narrow, out, more_out, factors, ids,         \
                       routing_weights, shared_logits, room, activated);                           \
    }

GEMV_KERNEL(gemv, false, 2)

/* Most models have 4 bits, and alone those need so few registers that more loads are in flight. */

GEMV_KERNEL(gemv_4_bits, true, 3)
