/* Repacks matrices from the CPU's compute layout into this back end's. */
#include "gpu/cuda/activations.cuh"
#include "gpu/cuda/layouts.cuh"
#include "gpu/kernels/decode.h"

/* A lane's 32 columns of one row, which are one K-block of the CPU's layout. Padding is zeros. */
struct SourceRow {
    u32 pairs[16] = {};                     /* of codes, or of bf16 */
    float scales[2] = {}, minimums[2] = {}; /* for each 16 columns: scale * value + minimum */
    u32 sub_scales[2] = {}, d = 0, m = 0;   /* two levels, as they are stored */

    METHOD void read(const uint8_t *buffer, const mk_gpu_matrix *from, int row, int kblock) {
        if (row >= from->rows || kblock >= from->kblocks) return;
        int panel = row / MK_PANEL, lane = row % MK_PANEL;
        const uint8_t *codes = kblock_codes(buffer, from, panel, kblock);
        if (is_integer(from)) read_integers(from, codes, lane);
        else read_floats(from, codes, lane);
        UNROLL for (int half = 0; half < 2; half++) {
            u32 column = kblock * MK_KBLOCK + half * MK_GPU_SPAN;
            struct terms terms;
            load_terms(buffer, from, panel, column, lane, 1, &terms);
            scales[half] = terms.scales[0];
            minimums[half] = terms.minimums[0];
            if (from->scaling == MK_SCALE_NONE) continue;
            const uint8_t *record = group_record(buffer, from, panel, column);
            sub_scales[half] = record[lane];
            if (!from->header_bytes) continue;
            const auto *factors = (const uint16_t *)super_record(buffer, from, panel, column);
            d = factors[lane];
            if (from->scaling != MK_SCALE_SUB_I8) m = factors[MK_PANEL + lane];
            if (from->scaling == MK_SCALE_SUB_U8 && half) sub_scales[1] = record[MK_PANEL + lane];
        }
    }

    /* Signed bytes become unsigned, so that every width is centred alike. */
    METHOD void read_integers(const mk_gpu_matrix *from, const uint8_t *codes, int lane) {
        u32 words[MK_QUADS][PATCH] = {}, quads[MK_QUADS];
        fetch_codes(codes, from->plane_stride, from->bits, lane, 1, words);
        if (from->bits == 4)
            unpack_width(from, 4, false, words, 0, quads); /* not through a table */
        else unpack_codes(from, from->bits, words, 0, quads);
        UNROLL for (int i = 0; i < 16; i++) {
            pairs[i] = pick_bytes(quads[i / 2], 0, i % 2 ? 0x4342 : 0x4140);
            if (from->bits == 8) pairs[i] ^= 0x00800080;
        }
    }

    METHOD void read_floats(const mk_gpu_matrix *from, const uint8_t *codes, int lane) {
        float values[MK_KBLOCK];
#define READ_FLOATS(kind) load_float_kblock(codes, from->plane_stride, kind, lane, values)
        FOR_FLOAT_KIND(from->values, READ_FLOATS);
        bool fp8 = from->values == MK_FLOAT8;
        float unit = fp8 ? 0x1p-120F : 1; /* which turns the value back into its bits */
        UNROLL for (int i = 0; i < 16; i++) {
            u32 pair = to_bf16_pair(values[2 * i] * unit, values[2 * i + 1] * unit);
            pairs[i] = fp8 ? (pair >> 8 & 0x00800080) | (pair >> 4 & 0x007F007F) : pair;
        }
    }
};

/* `second` is for the records that hold the last 16 of a lane's columns. */
template <class L> INLINE void write_codes(u32 *record, const SourceRow *rows, bool second) {
    u32 words[L::WORDS] = {};
    UNROLL for (int pair = 0; pair < 4 * L::FRAGMENTS; pair++) {
        const u32 *pairs = rows[pair % 2].pairs;
        L::Pairs::place(words, pair, second ? pairs[pair / 2 % 8 + 8] : pairs[pair / 2]);
    }
    UNROLL for (int i = 0; i < L::WORDS; i++) {
        int together = min(4, L::WORDS - i / 4 * 4);
        record[i / 4 * 4 * MK_GPU_LANES + lane_index() * together + i % 4] = words[i];
    }
}

/* The inverse of Record::load() and Record::scales_of(). */
template <class L>
INLINE void write_scales(const mk_cuda_matrix &m, u32 *side, const SourceRow *rows) {
    const SourceRow &upper = rows[0], &lower = rows[1];
    int lane = lane_index();
    bool leads = lane % (1 << m.group_shift) == 0;
    if constexpr (L::SCALES == MK_CUDA_SYMMETRIC) {
        constexpr float UPPER = L::CODES == MK_CUDA_FP8 ? 0x1p88F : 0x1p101F;
        constexpr float LOWER = L::CODES == MK_CUDA_FP8 ? UPPER : UPPER / 16;
        if (leads)
            side[lane >> m.group_shift] =
                to_bf16_pair(upper.scales[0] * UPPER, lower.scales[0] * LOWER);
    } else if constexpr (L::SCALES == MK_CUDA_AFFINE) {
        constexpr float CENTER = L::BITS == 8 ? 0 : 1 << (L::BITS - 1);
        if (leads)
            side[lane >> m.group_shift] = to_bf16_pair(64 * upper.scales[0], 64 * lower.scales[0]);
        if (leads && m.has_offsets)
            side[(MK_GPU_LANES + lane) >> m.group_shift] =
                to_bf16_pair(fmaf(upper.scales[0], CENTER, upper.minimums[0]),
                             fmaf(lower.scales[0], CENTER, lower.minimums[0]));
    } else if constexpr (L::SCALES == MK_CUDA_E8M0) {
        ((uint16_t *)side)[lane] = (uint16_t)(min(upper.sub_scales[0] + 94, 255U) |
                                              min(lower.sub_scales[0] + 94, 255U) << 8);
    } else if constexpr (L::SCALES == MK_CUDA_E4M3) {
        u32 word = 0;
        UNROLL for (int half = 0; half < 2; half++) {
            Codes<MK_CUDA_FP8, 8>::place(&word, half,
                                         upper.sub_scales[half] | lower.sub_scales[half] << 16);
        }
        side[lane] = word;
    } else if constexpr (L::TWO_LEVELS) {
        side[lane] = upper.sub_scales[0] | lower.sub_scales[0] << 8 | upper.sub_scales[1] << 16 |
                     lower.sub_scales[1] << 24;
        constexpr int FACTORS = L::SCALES == MK_CUDA_SUB_SIGNED ? 1 : 2;
        u32 *factors = side + MK_GPU_LANES + FACTORS * fragment_row();
        if (fragment_column() != 0) return;
        factors[0] = upper.d | lower.d << 16;
        if (FACTORS == 2) factors[1] = upper.m | lower.m << 16;
    }
}

/* A warp for each panel. */
CUDA_KERNEL(MK_CUDA_TOKEN_THREADS, 1) pack_matrix(ARGUMENTS mk_cuda_pack p) {
    const mk_cuda_matrix &m = p.to;
    int panel = block_index() * (MK_CUDA_TOKEN_THREADS / MK_GPU_LANES) + warp_index();
    int position = output_position(m.gated, panel, fragment_row());
    int row = p.feeds_matmul ? column_at_position(position) : position;
    const mk_gpu_matrix *sources[2] = {matrix_at(p.source, p.upper), matrix_at(p.source, p.lower)};
    auto *data = (uint8_t *)panel_data(m, p.expert, panel);
    auto *trailer = (mk_cuda_trailer *)(expert_data(m, p.expert) + m.trailer);
    int per_block = m.layout == mk_cuda_layout_bf16 ? 2 : 1;
    bool broken[2] = {};
    for (int k = 0; k < m.records; k++, data += MK_CUDA_PANELS * m.record_bytes) {
        SourceRow rows[2];
        UNROLL for (int i = 0; i < 2; i++) {
            rows[i].read(p.source, sources[i], row + (m.gated ? 0 : i),
                         k / per_block * 4 + fragment_column());
            broken[i] |= !is_finite(rows[i].scales[0] + rows[i].scales[1]);
        }
        with_layout(m.layout, [&](auto layout) {
            using L = decltype(layout);
            write_codes<L>((u32 *)data, rows, k % per_block);
            write_scales<L>(m, (u32 *)(data + L::CODE_BYTES), rows);
        });
    }
    float unit = 0;
    with_layout(m.layout, [&](auto layout) {
        using L = decltype(layout);
        unit =
            L::UNIT * (L::CODES == MK_CUDA_FP4 ? 2 : 1); /* the CPU's table has twice the values */
    });
    UNROLL for (int i = 0; i < 2; i++) {
        if (panel == 0 && lane_index() == 0) trailer->factors[i] = sources[i]->factor * unit;
        /* An E4M3 scale that is NaN would be read as 480, so the row's bias takes the NaN over. */
        bool poisoned = warp_ballot(broken[i]) >> 4 * fragment_row() & 15;
        int own = row + (m.gated ? 0 : i);
        if (m.has_bias && fragment_column() == 0)
            ((float *)(trailer + 1))[16 * panel + 2 * fragment_row() + i] =
                poisoned                 ? NOT_A_NUMBER
                : own < sources[i]->rows ? row_bias(p.source, sources[i], own)
                                         : 0;
    }
}

/* A block for each row. */
CUDA_KERNEL(MK_CUDA_TOKEN_THREADS, 1) pack_router(ARGUMENTS mk_cuda_pack_router p) {
    const mk_gpu_matrix *from = matrix_at(p.source, p.matrix);
    int row = block_index();
    for (int kblock = thread_index(); kblock < p.padded_hidden / MK_KBLOCK;
         kblock += MK_CUDA_TOKEN_THREADS) {
        float values[MK_KBLOCK] = {};
        if (kblock < from->kblocks)
            decode_kblock(p.source, from, is_integer(from), row, kblock, values);
        for (int term = 0; term < p.to.term_count; term++) {
            int64_t to_row = (int64_t)term * (p.experts + 1) + p.first_row + row;
            uint16_t *to = p.to.terms + to_row * p.padded_hidden + kblock * MK_KBLOCK;
            UNROLL for (int i = 0; i < MK_KBLOCK; i++) {
                to[i] = (uint16_t)bf16_term(values[i] * from->factor, term);
            }
        }
    }
    if (thread_index() == 0) p.to.bias[p.first_row + row] = row_bias(p.source, from, row);
}
