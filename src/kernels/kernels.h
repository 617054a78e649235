/* The table of kernels. format/packed.h describes the weights and defines panel, K-block,
 * super-block and quad.
 *
 * Kernels never allocate, start threads or keep state. Each fixes the order of its sums, so a
 * token's result does not depend on the other tokens of a call. */
#ifndef MK_KERNELS_KERNELS_H
#define MK_KERNELS_KERNELS_H

#include "base/error.h"
#include "kernels/forms.h"
#include "kernels/gating.h"
#include "kernels/norm.h"
#include "kernels/training.h"

enum { MK_MAX_TOKENS = 48 }; /* in one call of a panel kernel */

typedef float mk_panel_sums[MK_PANEL];

/* sums[t] = one panel of `w` times x[t], without the factor and the bias. Each x[t] covers
 * `w->kblocks` K-blocks, in the kernel's form. `sums` is aligned to a cache line. */
typedef void mk_panel_kernel(const struct mk_packed *w, int64_t panel, const void *const *x,
                             int64_t tokens, mk_panel_sums *sums);

/* Runs `rounds` rounds of a kernel's multiplying instructions on registers alone, and returns how
 * many products that made. Its rate is the kernel's ceiling. */
typedef int64_t mk_probe(int64_t rounds);

/* A matmul kernel, with all that its callers need to know. */
struct mk_cpu_kernel {
    mk_panel_kernel *run;
    int tile; /* the tokens that it multiplies at once; batches are cut at multiples of this */
    enum mk_form form;
    mk_probe *probe; /* NULL if it has no particular instruction */

    /* Both or neither are NULL. A thread calls `begin` before the first panel of a parallel task,
     * and `end` when the task returns. */
    void (*begin)(void), (*end)(void);

    /* Unless this is 0, the rows of this many tokens or more must be evenly spaced in memory. */
    int spaced_from;
};

/* Expands `out->kblocks` K-blocks of a panel of indexed weights, from `first` on, into the first
 * panel of `out`. Both numbers are whole super-blocks. */
typedef void mk_expander(const struct mk_packed *w, int64_t panel, int64_t first,
                         const struct mk_packed *out);
extern mk_expander *const mk_expand_portable, *const mk_expand_avx2, *const mk_expand_avx512;
extern mk_expander *const mk_expand_gathers;

struct mk_kernels {
    struct mk_cpu_kernel integer[MK_VARIANT_COUNT]; /* int8 activations */
    struct mk_cpu_kernel floating;                  /* f32 activations, any layout */

    /* bf16 activations, with BF16 weights or FP8 whose groups are whole K-blocks. Its `run` is NULL
     * on a level without BF16 dot products. */
    struct mk_cpu_kernel bf16;

    /* The same weights in `fast` precision, on a level where two BF16 products beat one in f32. */
    struct mk_cpu_kernel split_bf16;

    mk_packer *pack[MK_FORMS]; /* NULL for a form that this level never reads */
    mk_expander *expand;

    /* totals[rows[t]] += weights[t] * sums[t], without a fused multiply-add. If `weights` is NULL,
     * they are all 1. */
    void (*accumulate)(mk_panel_sums *sums, const float *weights, const int32_t *rows,
                       int64_t tokens, mk_panel_sums *totals);

    /* NaN passes through. `h` may be `gate` or `up`. */
    void (*activate)(const struct mk_gating *gating, const float *gate, const float *up,
                     int64_t count, float *h);

    struct mk_training_kernels training;
    struct mk_norm_kernels norm;
};

/* Fills the whole table, starting from the portable kernels and overriding those that `isa` does
 * better. An `isa` of NULL is the best that this machine has. `chosen` may be NULL. */
moekit_status mk_kernels_init(struct mk_kernels *kernels, const char *isa, const char **chosen,
                              moekit_error *error);

/* Gives every variant to one kernel that sums in 32 bits, each with the form that suits it. */
void mk_set_dot_kernels(struct mk_kernels *kernels, struct mk_cpu_kernel kernel);

/* Each of these overrides the entries that one instruction set does better. */
typedef void mk_level_init(struct mk_kernels *kernels);
mk_level_init mk_kernels_init_portable, mk_kernels_init_avx2, mk_kernels_init_avx512;
mk_level_init mk_kernels_init_neon, mk_kernels_init_avx512_bf16, mk_kernels_init_i8mm_bf16;
mk_level_init mk_integer_kernels_avx2, mk_integer_kernels_avx512;
mk_level_init mk_integer_kernels_avx_vnni, mk_integer_kernels_avx512_vnni;
mk_level_init mk_integer_kernels_neon, mk_integer_kernels_i8mm;
mk_level_init mk_integer_kernels_amx, mk_kernels_init_amx;

/* `amx` leaves small batches to this kernel. */
mk_panel_kernel mk_multiply_avx512_vnni;

#endif
