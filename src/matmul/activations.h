/* Activations in the forms that kernels read, and their product with a panel of weights. */
#ifndef MK_MATMUL_ACTIVATIONS_H
#define MK_MATMUL_ACTIVATIONS_H

#include "options/settings.h"

/* What a set of matrices needs of its input. */
struct mk_input_needs {
    bool floats;
    unsigned forms;            /* bit f for enum mk_form f */
    int64_t reordered_kblocks; /* of the widest matrix that has a column order */
};

void mk_input_needs_add(struct mk_input_needs *needs, const struct mk_packed *w,
                        const struct mk_settings *settings);

/* One row a token, padded with zeros to whole K-blocks. */
struct mk_activations {
    int64_t columns, kblocks;
    float *floats; /* a form is NULL if nothing needs it */
    uint8_t *forms[MK_FORMS];
};

struct mk_activations mk_activations_take(struct mk_arena *arena, struct mk_input_needs needs,
                                          int64_t rows, int64_t columns);

int64_t mk_activation_bytes(struct mk_input_needs needs, int64_t columns);

float *mk_activation_floats(const struct mk_activations *rows, int64_t row);

/* Of one row. */
int64_t mk_form_bytes(enum mk_form form, int64_t kblocks);

static inline void *mk_activation_form(const struct mk_activations *rows, enum mk_form form,
                                       int64_t row) {
    return rows->forms[form] + row * mk_form_bytes(form, rows->kblocks);
}

/* Zeros the padding of a row whose floats are written in place. */
void mk_activations_pad(const struct mk_activations *rows, int64_t row);

/* Writes `count` values to a row from `first` on, a multiple of MK_KBLOCK, and pads their last
 * K-block. In bf16 precision it rounds them. */
void mk_activations_write(const struct mk_settings *settings, const struct mk_activations *rows,
                          int64_t row, int64_t first, int64_t count, const float *values);

/* Once all of a row is written: makes the forms whose scales span several K-blocks. */
void mk_activations_finish(const struct mk_settings *settings, const struct mk_activations *rows,
                           int64_t row);

/* Both, for a whole row. */
void mk_activations_set(const struct mk_settings *settings, const struct mk_activations *rows,
                        int64_t row, const float *values);

/* Some of the rows, made ready for one matrix. */
struct mk_operand {
    const struct mk_packed *w;
    mk_panel_kernel *kernel;
    bool round;
    int64_t tokens;
    const void *x[MK_MAX_TOKENS];
};

/* The room that mk_operand_bind() needs to reorder columns. */
static inline int64_t mk_reorder_bytes(struct mk_input_needs needs, int64_t tokens) {
    return needs.reordered_kblocks * MK_KBLOCK * tokens * (int64_t)sizeof(float);
}

/* Takes rows indices[first + i], or first + i if `indices` is NULL, for i below `tokens`. */
void mk_operand_bind(struct mk_operand *operand, const struct mk_settings *settings,
                     const struct mk_packed *w, const struct mk_activations *rows,
                     const int32_t *indices, int64_t first, int64_t tokens, void *reorder_buffer);

/* sums[t] = that panel's outputs for token t, complete with factor and bias. */
void mk_multiply_panel(const struct mk_operand *operand, int64_t panel, mk_panel_sums *sums);

/* A kernel takes at most MK_MAX_TOKENS tokens, so `total` tokens are cut into this many batches. */
static inline int64_t mk_batch_count(int64_t total) { return mk_ceil_div(total, MK_MAX_TOKENS); }

struct mk_token_range {
    int64_t first, count;
};

/* The batches are about equal. All but the last are a multiple of 12 tokens, which the tile sizes
 * of all kernels divide. */
static inline struct mk_token_range mk_batch_at(int64_t total, int64_t index) {
    int64_t size = mk_round_up(mk_ceil_div(total, mk_batch_count(total)), 12);
    return (struct mk_token_range){index * size, mk_min(size, total - index * size)};
}

#endif
