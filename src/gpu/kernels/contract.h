/* What the host and the kernels agree on. It is C, OpenCL C and CUDA at once, so it includes
 * nothing: format/constants.h and the sized integers come first.
 *
 * Every kernel takes one struct by value, then arrays. An array that is absent is NULL. */
#ifndef MK_GPU_KERNELS_CONTRACT_H
#define MK_GPU_KERNELS_CONTRACT_H

#define MK_GPU_KERNELS(X)                                                                          \
    X(prepare_rows)                                                                                \
    X(route_tokens)                                                                                \
    X(count_requests)                                                                              \
    X(scatter_requests)                                                                            \
    X(gemv)                                                                                        \
    X(gemv_4_bits)                                                                                 \
    X(gemm_f32)                                                                                    \
    X(gemm_bf16)                                                                                   \
    X(norm_rows)                                                                                   \
    X(add_identity)                                                                                \
    X(combine_tokens)                                                                              \
    X(norm_streams)                                                                                \
    X(average_streams)                                                                             \
    X(mix_streams)

#define MK_GPU_THREADS 256 /* of every block; a macro, because attributes take it */

enum {
    MK_GPU_LANES = 32, /* of a warp, which is only a way to count threads unless it is CUDA's */
    MK_GPU_WARPS = MK_GPU_THREADS / MK_GPU_LANES,
    MK_GPU_SPAN = 16,       /* columns; every group is a multiple of it */
    MK_GPU_RUN_KBLOCKS = 8, /* GEMV: what a warp reads at once */
    MK_GPU_TILE_ROWS = 128,
    MK_GPU_TILE_TOKENS = 64,
    MK_GPU_KEY_RUN = 16, /* the router pads its lists to this */
    MK_GPU_MAX_TOP_K = 1024,
    MK_GPU_MAX_STREAMS = 32,
};

/* A struct mk_packed on the device. A buffer of weights begins with a table of these. Each expert
 * has three, by projection; an absent matrix has no rows. */
struct mk_gpu_matrix {
    int64_t codes, scales, bias, order; /* from the buffer's start; 0 for none */
    uint32_t plane_stride; /* a matrix is under 2 GiB, so offsets in it need one register */
    int32_t rows, kblocks, padding;
    int32_t values, bits, has_table;
    int32_t group, scaling, offset;
    int32_t panel_scale_bytes, header_bytes, record_bytes, super_bytes;
    float zero, factor;
    uint32_t table[4];
};

enum { MK_GPU_GATE, MK_GPU_UP, MK_GPU_DOWN, MK_GPU_PROJECTIONS };

/* Activations are rows padded with zeros to whole K-blocks: as floats, and in one narrow form. */
enum mk_gpu_narrow { MK_GPU_NO_NARROW, MK_GPU_INT8, MK_GPU_BF16 };

/* A K-block in int8: two spans, each with its own scale. */
struct mk_gpu_int8_kblock {
    uint32_t quads[MK_QUADS];
    float scales[2], sums[2]; /* value = scale * code; the sum of the values */
};

/* Of the caller's x and y. */
enum mk_gpu_type { MK_GPU_TYPE_F32, MK_GPU_TYPE_F16, MK_GPU_TYPE_BF16 };

struct mk_gpu_prepare {
    int32_t columns, kblocks, narrow, x_type;
};

/* A token's requests are its slots, then the shared expert if it takes part. That is expert number
 * `experts`. Request r is of token r / per_token. */
struct mk_gpu_requests {
    int32_t tokens, top_k, per_token, experts;
};

/* Up to MK_GPU_TILE_TOKENS sorted requests of one expert. Entry 0 only counts the others. */
struct mk_gpu_tile {
    int32_t expert, first, count;
};

enum mk_gpu_score {
    MK_GPU_SOFTMAX,
    MK_GPU_SIGMOID,
    MK_GPU_SQRT_SOFTPLUS,
    MK_GPU_WINNERS_SOFTMAX,
    MK_GPU_SPARSEMIXER,
};

struct mk_gpu_route {
    int32_t experts, top_k, score, renormalize, vocabulary;
    int32_t groups, groups_used, best_two;
    int32_t expert_room, group_room; /* the two counts, padded */
    int32_t fixed_experts, bias_on_logits;
    float temperature, scale, logit_cap, jitter, renormalize_epsilon;

    int32_t revised_tokens, protect; /* the rule for resident experts acts on the first tokens */
    float bonus, skip_below, least_sum;
};

/* What that rule did to a token. */
struct mk_gpu_change {
    int32_t picks, replaced, skipped;
    float lost_weight;
};

enum mk_gpu_mode {
    MK_GPU_PLAIN,    /* every token times one or two matrices, as if they were stacked */
    MK_GPU_GATE_UP,  /* every request's activated row */
    MK_GPU_DOWN_SUM, /* down: a GEMV gives the tokens' weighted sums, a GEMM its requests' rows */
};

enum mk_gpu_epilogue {
    MK_GPU_AS_IT_IS,
    MK_GPU_SILU,
    MK_GPU_TWICE_SIGMOID,
    MK_GPU_SIGMOID_TIMES, /* the sigmoid times the same element of `factors` */
};

/* One matrix of a plain matmul. Columns of a result past the matrix's rows become zeros. */
struct mk_gpu_target {
    int32_t matrix, row_blocks, columns, factor_columns, epilogue;
    float divisor; /* before the epilogue */
};

/* As in kernels/gating.h. */
enum mk_gpu_curve {
    MK_GPU_CURVE_SILU,
    MK_GPU_CURVE_RELU_SQUARED = 2,
    MK_GPU_CURVE_RELU,
    MK_GPU_CURVE_GELU,
};

struct mk_gpu_activation {
    int32_t curve, limit_after_curve, ungated;
    float slope, shift, limit, gate_cap, up_cap;
};

struct mk_gpu_matmul {
    struct mk_gpu_requests requests;
    int32_t mode, narrow;
    int32_t row_blocks;             /* for each token, request or tile */
    int32_t parts;                  /* GEMV: the warps that share a matrix */
    int32_t input_kblocks, columns; /* of a row of the input, and of an expert's result */
    int32_t sums_type;
    struct mk_gpu_activation activation;
    float shared_limit;
    struct mk_gpu_target first, second;
};

struct mk_gpu_streams {
    int32_t streams, hidden, gates, sinkhorn, iterations;
    float epsilon, sinkhorn_epsilon;
};

struct mk_gpu_combine {
    struct mk_gpu_requests requests;
    struct mk_gpu_streams around; /* only `hidden`, without a residual */
    int32_t y_type;
};

struct mk_gpu_norm_rows {
    int32_t width, columns; /* of a row, and of its result, which is padded with zeros */
    int32_t v_type, gain_rows, gain_first;
    float epsilon, gain_offset;
};

struct mk_gpu_identity {
    int32_t top_k, first_identity, width, x_type;
};

struct mk_gpu_norm {
    int32_t runs, length; /* a token is `runs` vectors, each normed alone */
    int32_t columns;      /* of the result, which is padded to them */
    float epsilon;
};

#endif
