/* A warp's 32 tokens by 32 rows of a tile, without tensor cores. Both operands are in local memory:
 * `words` for each token or row, `stride` apart. A word is a float, or two bf16. */

enum { WARP_TILE = 32, LANE_ROWS = 4, LANE_TOKENS = 8 };

/* Lane l has rows l % 8 + 8 i and tokens l / 8 + 4 j, so that no two loads share a bank. */
struct lane_sums {
    float sums[LANE_TOKENS][LANE_ROWS];
};

INLINE int lane_row(int i) { return lane_index() % LANE_TOKENS + i * LANE_TOKENS; }
INLINE int lane_token(int j) { return lane_index() / LANE_TOKENS + j * LANE_ROWS; }

INLINE void clear_lanes(struct lane_sums *s) {
    UNROLL for (int j = 0; j < LANE_TOKENS; j++) {
        UNROLL for (int i = 0; i < LANE_ROWS; i++) s->sums[j][i] = 0;
    }
}

INLINE float add_word_product(bool pairs, uint32_t a, uint32_t b, float sum) {
    if (!pairs) return fma(as_float(a), as_float(b), sum);
    sum = fma(as_float(a << 16), as_float(b << 16), sum);
    return fma(as_float(a & 0xFFFF0000U), as_float(b & 0xFFFF0000U), sum);
}

INLINE void multiply_lanes(bool pairs, struct lane_sums *s, LOCAL const uint32_t *tokens,
                           LOCAL const uint32_t *rows, int words, int stride) {
    NO_UNROLL for (int word = 0; word < words; word += 4) {
        uint32_t w[LANE_ROWS][4], x[4];
        UNROLL for (int i = 0; i < LANE_ROWS; i++) {
            split_words(*(LOCAL const uint4 *)(rows + lane_row(i) * stride + word), w[i]);
        }
        UNROLL for (int j = 0; j < LANE_TOKENS; j++) {
            split_words(*(LOCAL const uint4 *)(tokens + lane_token(j) * stride + word), x);
            UNROLL for (int k = 0; k < 4; k++) {
                UNROLL for (int i = 0; i < LANE_ROWS; i++) {
                    s->sums[j][i] = add_word_product(pairs, w[i][k], x[k], s->sums[j][i]);
                }
            }
        }
    }
}

/* As floats, results[token * stride + row]. */
INLINE void store_lanes(const struct lane_sums *s, LOCAL uint32_t *results, int stride) {
    UNROLL for (int j = 0; j < LANE_TOKENS; j++) {
        UNROLL for (int i = 0; i < LANE_ROWS; i++) {
            results[lane_token(j) * stride + lane_row(i)] = as_uint(s->sums[j][i]);
        }
    }
}

#ifndef HAS_TENSOR_CORES
#define tensor_sums lane_sums
#define clear_tensor clear_lanes
#define multiply_tensor(s, tokens, rows, words, stride)                                            \
    multiply_lanes(true, s, tokens, rows, words, stride)
#define store_tensor store_lanes
#endif
