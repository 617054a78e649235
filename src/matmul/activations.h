/* Activations in the forms that kernels read (kernels/forms.h), and
 * their matmul with one panel of weights. */
#ifndef MK_MATMUL_ACTIVATIONS_H
#define MK_MATMUL_ACTIVATIONS_H

#include "options/settings.h"

/* Returns the kernel that multiplies these weights, which lives in `settings`. */
const struct mk_cpu_kernel *mk_kernel_for(const struct mk_settings *settings,
                                          const struct mk_packed *w);

/* The forms in which a set of matrices needs its input. */
struct mk_input_needs {
    bool floats;
    unsigned forms;            /* bit f is set for enum mk_form f */
    int64_t reordered_kblocks; /* the K-blocks of the widest matrix that has a column order */
    int64_t gathered_bytes;    /* of the longest row that a kernel wants evenly spaced */
};

void mk_input_needs_add(struct mk_input_needs *needs, const struct mk_packed *w,
                        const struct mk_settings *settings);

/* One row per token, padded with zeros to whole K-blocks. */
struct mk_activations {
    int64_t columns, kblocks;
    float *floats; /* NULL if no matrix needs them, as is each form below */
    uint8_t *forms[MK_FORMS];
};

struct mk_activations mk_activations_take(struct mk_arena *arena, struct mk_input_needs needs,
                                          int64_t rows, int64_t columns);

int64_t mk_activation_bytes(struct mk_input_needs needs, int64_t columns);

float *mk_activation_floats(const struct mk_activations *rows, int64_t row);

/* Returns the bytes of one row in that form. */
int64_t mk_form_bytes(enum mk_form form, int64_t kblocks);

/* An odd number of cache lines spreads the rows over all cache sets. */
static inline int64_t mk_form_stride(enum mk_form form, int64_t kblocks) {
    return (mk_ceil_div(mk_form_bytes(form, kblocks), MK_CACHE_LINE) | 1) * MK_CACHE_LINE;
}

static inline void *mk_activation_form(const struct mk_activations *rows, enum mk_form form,
                                       int64_t row) {
    return rows->forms[form] + row * mk_form_stride(form, rows->kblocks);
}

/* Zeros the padding of a row whose floats are written in place. */
void mk_activations_pad(const struct mk_activations *rows, int64_t row);

/* Writes `count` values to a row from column `first` on, which is a multiple of MK_KBLOCK, and pads
 * their last K-block. In bf16 precision it rounds them. */
void mk_activations_write(const struct mk_settings *settings, const struct mk_activations *rows,
                          int64_t row, int64_t first, int64_t count, const float *values);

/* Makes the forms whose scales cover a super-block. Call it once the whole row is written. */
void mk_activations_finish(const struct mk_settings *settings, const struct mk_activations *rows,
                           int64_t row);

/* Writes and finishes a whole row. */
void mk_activations_set(const struct mk_settings *settings, const struct mk_activations *rows,
                        int64_t row, const float *values);

/* A batch of tokens bound to one matrix: the kernel to call, and each token's row in the form that
 * this kernel reads. */
struct mk_operand {
    const struct mk_packed *w;
    const struct mk_cpu_kernel *kernel;
    mk_expander *expand;
    enum mk_variant_id variant; /* the kernel's, which in `fine` precision may not be w's */
    bool round;
    int64_t tokens;
    const void *x[MK_MAX_TOKENS];
};

/* Returns the size of the buffer that mk_operand_bind() needs to reorder columns. */
static inline int64_t mk_reorder_bytes(struct mk_input_needs needs, int64_t tokens) {
    return needs.reordered_kblocks * MK_KBLOCK * tokens * (int64_t)sizeof(float);
}

/* The same where it is given indices, and may have to bring their rows together. */
static inline int64_t mk_gather_bytes(struct mk_input_needs needs, int64_t tokens) {
    return mk_max(mk_reorder_bytes(needs, tokens), needs.gathered_bytes * tokens);
}

/* Binds `tokens` rows. Token i is row indices[first + i], or row first + i if `indices` is NULL. */
void mk_operand_bind(struct mk_operand *operand, const struct mk_settings *settings,
                     const struct mk_packed *w, const struct mk_activations *rows,
                     const int32_t *indices, int64_t first, int64_t tokens, void *reorder_buffer);

/* Binds the tokens of `other` to another matrix, and returns true, if it can read the same rows. */
bool mk_operand_share(struct mk_operand *operand, const struct mk_settings *settings,
                      const struct mk_packed *w, const struct mk_operand *other);

/* Sets sums[t] to that panel's outputs for token t, with the factor and the bias applied. */
void mk_multiply_panel(const struct mk_operand *operand, int64_t panel, mk_panel_sums *sums);

/* A kernel takes at most MK_MAX_TOKENS tokens, so `total` tokens are cut into this many batches. */
static inline int64_t mk_batch_count(int64_t total) { return mk_ceil_div(total, MK_MAX_TOKENS); }

struct mk_token_range {
    int64_t first, count;
};

/* The batches are about equal. All but the last are whole tiles, or as large as a batch can be. */
static inline struct mk_token_range mk_tiled_batch_at(int64_t tile, int64_t total, int64_t index) {
    int64_t size = mk_round_up(mk_ceil_div(total, mk_batch_count(total)), tile);
    size = mk_min(size, MK_MAX_TOKENS);
    return (struct mk_token_range){index * size, mk_min(size, total - index * size)};
}

/* The same for a batch that goes through several matrices, with a size that most tiles divide. */
static inline struct mk_token_range mk_batch_at(const struct mk_settings *settings, int64_t total,
                                                int64_t index) {
    return mk_tiled_batch_at(mk_max(12, settings->kernels.bf16.tile), total, index);
}

#endif
