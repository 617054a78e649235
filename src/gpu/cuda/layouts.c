#include "gpu/cuda/layouts.h"

#include "format/format.h"

#define LAYOUT_ROW(name, ...) {__VA_ARGS__},
static const struct layout {
    enum mk_cuda_codes codes;
    int bits;
    enum mk_cuda_scales scales;
} layouts[] = {MK_CUDA_LAYOUTS(LAYOUT_ROW)};

static bool holds_codes(const struct layout *to, const struct mk_layout *from) {
    switch (to->codes) {
    case MK_CUDA_BF16: return !mk_is_integer(from) && from->values != MK_FLOAT8;
    case MK_CUDA_FP8: return from->values == MK_FLOAT8;
    case MK_CUDA_FP4: return from->table == mk_fp4_table;
    default: return mk_is_integer(from) && !from->table && from->bits == to->bits;
    }
}

/* Whether the middle code stands for zero in every group. */
static bool is_symmetric(const struct mk_layout *from) {
    int middle = from->values == MK_UNSIGNED ? 1 << (from->bits - 1) : 0;
    return from->offset == MK_OFFSET_NONE && from->scaling != MK_SCALE_SUB_U4 &&
           from->zero == (float)middle;
}

static bool holds_scales(const struct layout *to, const struct mk_layout *from) {
    switch (to->scales) {
    case MK_CUDA_UNSCALED: return from->scaling == MK_SCALE_NONE;
    case MK_CUDA_SYMMETRIC: return from->group % 32 == 0 && is_symmetric(from);
    case MK_CUDA_AFFINE: return from->group % 32 == 0;
    case MK_CUDA_E8M0: return from->group % 32 == 0 && from->scaling == MK_SCALE_E8M0;
    case MK_CUDA_E4M3: return from->scaling == MK_SCALE_E4M3;
    case MK_CUDA_SUB_BYTES:
        return from->group == 32 && from->scaling == MK_SCALE_SUB_U8 && from->zero == 0;
    case MK_CUDA_SUB_SIGNED: return from->scaling == MK_SCALE_SUB_I8 && is_symmetric(from);
    default: return from->scaling == MK_SCALE_SUB_U4 && from->zero == 0;
    }
}

/* Of a record, as Record::load() reads it. */
static int record_bytes(const struct layout *layout, const struct mk_cuda_matrix *m) {
    int codes = 16 * MK_CUDA_K_BLOCK * layout->bits / 8;
    switch (layout->scales) {
    case MK_CUDA_UNSCALED: return codes / 2;
    case MK_CUDA_SYMMETRIC:
    case MK_CUDA_AFFINE: return codes + ((1 + m->has_offsets) * 128 >> m->group_shift);
    case MK_CUDA_E8M0: return codes + 64;
    case MK_CUDA_E4M3: return codes + 128;
    case MK_CUDA_SUB_SIGNED: return codes + 128 + 32;
    default: return codes + 128 + 64;
    }
}

/* Fills in the fields that say how one matrix is stored. */
static bool choose_layout(const struct mk_weights *weights, struct mk_cuda_matrix *m) {
    struct mk_packed plan;
    mk_source_plan(&weights->source, weights->quantize, &plan);
    const struct mk_layout *from = &plan.layout;
    for (int i = 0; i < MK_CUDA_LAYOUT_COUNT && !plan.reordered; i++) {
        const struct layout *to = &layouts[i];
        if (!holds_codes(to, from) || !holds_scales(to, from)) continue;
        *m = (struct mk_cuda_matrix){.layout = i};
        if (to->scales == MK_CUDA_SYMMETRIC || to->scales == MK_CUDA_AFFINE) {
            bool whole = from->group % 128 == 0 || from->group >= plan.columns;
            m->group_shift = whole ? 2 : from->group % 64 == 0;
            m->has_offsets = !is_symmetric(from);
        }
        m->record_bytes = record_bytes(to, m);
        m->has_bias =
            mk_has_part(mk_source_parts(&weights->source), MK_BIAS) || to->scales == MK_CUDA_E4M3;
        return true;
    }
    return false;
}

/* Adds a matrix to those that `all` describes, of which there are none while it has no size. */
static bool add_matrix(const struct mk_weights *weights, struct mk_cuda_matrix *all) {
    struct mk_cuda_matrix m;
    if (!mk_source_exists(&weights->source)) return true;
    if (!choose_layout(weights, &m)) return false;
    if (!all->record_bytes) *all = m;
    all->has_bias |= m.has_bias;
    return m.layout == all->layout && m.group_shift == all->group_shift &&
           m.has_offsets == all->has_offsets;
}

static void set_size(struct mk_cuda_matrix *m, int64_t rows, int64_t columns) {
    m->row_tiles = (int32_t)(rows / MK_CUDA_TILE_ROWS);
    m->records = (int32_t)(columns / MK_CUDA_K_BLOCK * (m->layout == mk_cuda_layout_bf16 ? 2 : 1));
    m->trailer = (int64_t)m->row_tiles * m->records * MK_CUDA_PANELS * m->record_bytes;
    m->expert_bytes = mk_round_up(
        m->trailer + (int64_t)sizeof(struct mk_cuda_trailer) + m->has_bias * rows * 4, 256);
}

bool mk_cuda_plan_experts(const moekit_layer *layer, int kind, struct mk_cuda_experts *experts) {
    *experts = (struct mk_cuda_experts){0};
    int64_t columns = mk_round_up(layer->kinds[kind].intermediate_size, MK_CUDA_K_BLOCK);
    int64_t hidden = mk_round_up(layer->info.hidden, MK_CUDA_K_BLOCK);
    if (!columns) return true;
    int64_t first = kind == MK_SHARED ? layer->info.experts : 0;
    for (int64_t e = first; e < layer->info.experts + (kind == MK_SHARED); e++)
        if (!add_matrix(mk_expert_weights(layer, e, MOEKIT_GATE), &experts->up) ||
            !add_matrix(mk_expert_weights(layer, e, MOEKIT_UP), &experts->up) ||
            !add_matrix(mk_expert_weights(layer, e, MOEKIT_DOWN), &experts->down))
            return false;
    experts->columns = (int32_t)columns;
    experts->up.gated = mk_source_exists(&mk_expert_weights(layer, first, MOEKIT_GATE)->source);
    set_size(&experts->up, columns * (1 + experts->up.gated), hidden);
    set_size(&experts->down, hidden, columns);
    return true;
}
