/* What the host and the CUDA back end's kernels agree on. It is both C and C++, and follows
 * gpu/kernels/contract.h. Every kernel takes one of these structs; its pointers are the device's.
 *
 * Weights are the A operand of the tensor cores' 16 x 8 x 16 multiplication, and tokens are B.
 *   - A fragment is 16 rows by 16 columns of weights: the A of one instruction.
 *   - A record is the codes and scales of 8 fragments side by side, or of 4 in bf16.
 *   - A panel is the records of 16 rows, and a row tile is 8 panels.
 * A matrix is stored as [row tile][record][panel], so what a block needs next is one run of bytes.
 */
#ifndef MK_GPU_CUDA_CONTRACT_H
#define MK_GPU_CUDA_CONTRACT_H

#define MK_CUDA_PACK_KERNELS(X) X(pack_matrix) X(pack_router)
#define MK_CUDA_ROUTING_KERNELS(X)                                                                 \
    X(gemv_route) X(logits_16x8) X(logits_64x32) X(gemm_dispatch) X(gemm_combine)
#define MK_CUDA_GEMV_KERNELS(X) X(gemv_gate_up) X(gemv_down)

enum {
    MK_CUDA_PANELS = 8,
    MK_CUDA_TILE_ROWS = 128,
    MK_CUDA_K_BLOCK = 128, /* rows of activations are padded to a multiple of this */

    /* What a warp can route by itself. The portable kernel routes the rest. */
    MK_CUDA_MAX_EXPERTS = 1024,
    MK_CUDA_MAX_TOP_K = 32,
    MK_CUDA_MAX_GROUPS = 32,
    MK_CUDA_EXPERT_RUN = 128,

    MK_CUDA_MAX_GEMV_TOKENS = 32,
    MK_CUDA_MAX_GEMV_WARPS = 24,
    MK_CUDA_ROUTER_THREADS = 256,
    MK_CUDA_TOKEN_THREADS = 128, /* of the kernels that dispatch, combine and pack */
    MK_CUDA_COUNT_STRIDE = 32, /* atomics on one cache line take turns, so each count has its own */

    MK_CUDA_SMALL_TILE = 32, /* the most tokens of a tile, for each GEMM kernel */
    MK_CUDA_LARGE_TILE = 96,
    MK_CUDA_WGMMA_TILE = 144,
    MK_CUDA_MAX_MMA_STAGES = 6,
    MK_CUDA_MAX_WGMMA_STAGES = 12,
    MK_CUDA_WGMMA_CONTROL_BYTES = 1024, /* of shared memory, after the stages */
};

/* A warp that routes has this many scores and as many keys in dynamic shared memory. */
#define MK_CUDA_EXPERT_ROOM(experts)                                                               \
    (((experts) + 2 * MK_CUDA_EXPERT_RUN - 1) & -(2 * MK_CUDA_EXPERT_RUN))

enum mk_cuda_codes { MK_CUDA_BF16, MK_CUDA_FP8, MK_CUDA_FP4, MK_CUDA_INT };

enum mk_cuda_scales {
    MK_CUDA_UNSCALED,
    MK_CUDA_SYMMETRIC,   /* a bf16 scale for 32, 64 or 128 columns */
    MK_CUDA_AFFINE,      /* the same, and perhaps a bf16 offset */
    MK_CUDA_E8M0,        /* for 32 columns */
    MK_CUDA_E4M3,        /* for 16 */
    MK_CUDA_SUB_BYTES,   /* two levels: a byte of scale and one of minimum for 32 */
    MK_CUDA_SUB_SIGNED,  /* a signed byte of scale for 16 */
    MK_CUDA_SUB_NIBBLES, /* a nibble of scale and one of minimum for 16 */
};

/* X(name, codes, bits, scales). A matrix takes the first that can hold it. */
#define MK_CUDA_LAYOUTS(X)                                                                         \
    X(bf16, MK_CUDA_BF16, 16, MK_CUDA_UNSCALED)                                                    \
    X(fp8, MK_CUDA_FP8, 8, MK_CUDA_SYMMETRIC)                                                      \
    X(mxfp4, MK_CUDA_FP4, 4, MK_CUDA_E8M0)                                                         \
    X(nvfp4, MK_CUDA_FP4, 4, MK_CUDA_E4M3)                                                         \
    X(q2_k, MK_CUDA_INT, 2, MK_CUDA_SUB_NIBBLES)                                                   \
    X(q3_k, MK_CUDA_INT, 3, MK_CUDA_SUB_SIGNED)                                                    \
    X(q4_k, MK_CUDA_INT, 4, MK_CUDA_SUB_BYTES)                                                     \
    X(q6_k, MK_CUDA_INT, 6, MK_CUDA_SUB_SIGNED)                                                    \
    X(int4_symmetric, MK_CUDA_INT, 4, MK_CUDA_SYMMETRIC)                                           \
    X(int2, MK_CUDA_INT, 2, MK_CUDA_AFFINE)                                                        \
    X(int3, MK_CUDA_INT, 3, MK_CUDA_AFFINE)                                                        \
    X(int4, MK_CUDA_INT, 4, MK_CUDA_AFFINE)                                                        \
    X(int5, MK_CUDA_INT, 5, MK_CUDA_AFFINE)                                                        \
    X(int6, MK_CUDA_INT, 6, MK_CUDA_AFFINE)                                                        \
    X(int8, MK_CUDA_INT, 8, MK_CUDA_AFFINE)

#define MK_CUDA_LAYOUT_ID(name, ...) mk_cuda_layout_##name,
enum mk_cuda_layout { MK_CUDA_LAYOUTS(MK_CUDA_LAYOUT_ID) MK_CUDA_LAYOUT_COUNT };

/* One projection of several experts, which lie `expert_bytes` apart. Gate and up are one matrix. */
struct mk_cuda_matrix {
    uint8_t *data;
    int64_t expert_bytes;
    int64_t trailer; /* after an expert's records: a struct mk_cuda_trailer, then any bias */
    int32_t layout, row_tiles, records, record_bytes;
    int32_t group_shift, has_offsets; /* 32 << group_shift columns share a bf16 scale */
    int32_t gated, has_bias;
};

/* Of a fragment's upper and lower eight rows, which are gate and up in a gated matrix. */
struct mk_cuda_trailer {
    float factors[2], padding[2];
};

/* The routed experts, or the shared one. */
struct mk_cuda_experts {
    struct mk_cuda_matrix up, down;
    struct mk_gpu_activation activation;
    int32_t columns; /* the intermediate size, padded */

    /* bf16, a row for each request. GEMV needs no outputs. */
    uint16_t *activated, *outputs;

    /* GEMM. Tiles past the last have a count of 0. */
    struct mk_cuda_tile *tiles;
    int32_t max_tiles, tile_tokens;
};

enum { MK_CUDA_ROUTED, MK_CUDA_SHARED, MK_CUDA_KINDS };

/* Each weight is the exact sum of up to three bf16 terms, so tensor cores can route in f32. The
 * shared expert's router is the last row. */
struct mk_cuda_router {
    uint16_t *terms; /* [term][experts + 1][padded hidden] */
    float *bias;     /* [experts + 1] */
    int32_t term_count;
};

/* A GEMV's `expert` counts those on the device, and a GEMM's is the id. If it is -1, the weight is
 * 0, or NaN for a wrong id. */
struct mk_cuda_request {
    int32_t expert;
    float weight;
};

/* `count` requests of an expert, from `first` on in the lists. They take the rows from `row` on.
 * `expert` counts those on the device. */
struct mk_cuda_tile {
    int32_t expert, first, count, row;
};

struct mk_cuda_call {
    struct mk_gpu_requests shape;
    int32_t hidden, padded_hidden;
    int32_t x_type, y_type;
    const void *x;
    void *y;

    /* The router's rows from `first_logit` up to `last_logit` are multiplied. */
    struct mk_cuda_router router;
    int32_t first_logit, last_logit;
    float *logits, *shared_logits; /* the second is NULL unless the shared expert has a router */

    /* With `chooses`, the rule fills `ids` and `weights`. Otherwise they are given. */
    int32_t chooses;
    struct mk_gpu_route rule;
    const float *correction_bias;
    const int32_t *token_experts, *token_ids;
    int32_t *ids;
    float *weights;

    /* The rest is NULL if the call only routes. */
    const int32_t *device_index; /* of each expert, or -1; NULL too if all are on the device */
    struct mk_cuda_request *requests;
    uint16_t *input; /* x in bf16, padded */
    float *starts;   /* what a token's sum starts from: 0, or NaN if its input is not finite */
    struct mk_cuda_experts kinds[MK_CUDA_KINDS];

    uint32_t *arrivals; /* for each token of a GEMV; zero between kernels */

    /* GEMV */
    int32_t prefetch_bytes; /* of the down matrix, for each block of gate and up */
    int32_t down_parts;     /* the warps that share one request's columns */

    /* GEMM. After the experts' counts come the job counters of the four multiplications. */
    int32_t *counts, counter_count;
    int32_t *lists, list_capacity; /* the tokens of each expert */
    int32_t *positions;            /* of each request in its list */
    int32_t *first_rows;           /* of each expert */
};

/* When a GEMM needs the kernel before it to have ended. */
enum mk_cuda_wait {
    MK_CUDA_WAIT_FIRST,     /* that kernel makes the tiles */
    MK_CUDA_WAIT_FOR_INPUT, /* it makes the input, so weights can be fetched meanwhile */
    MK_CUDA_WAIT_LAST,      /* it is unrelated, but those that follow wait only for this one */
};

struct mk_cuda_gemm {
    struct mk_cuda_matrix weights;
    struct mk_gpu_activation activation;
    int32_t activates;
    const uint16_t *input;
    uint16_t *output;
    int32_t input_columns, output_columns;
    const int32_t *lists; /* which rows of the input to gather; NULL for the tile's own */
    const struct mk_cuda_tile *tiles;
    int32_t max_tiles, tile_tokens;
    int32_t stages, stage_bytes;
    int32_t wait;
    int32_t *next_job;
};

/* The matrices are in the CPU's layout, in a buffer that begins with their struct mk_gpu_matrix. */
struct mk_cuda_pack {
    const uint8_t *source;
    int32_t upper, lower; /* the matrices for a fragment's upper and lower rows */
    struct mk_cuda_matrix to;
    int32_t expert;
    int32_t feeds_matmul; /* its outputs are another matrix's input */
};

struct mk_cuda_pack_router {
    const uint8_t *source;
    int32_t matrix, first_row;
    struct mk_cuda_router to;
    int32_t experts, padded_hidden;
};

#endif
