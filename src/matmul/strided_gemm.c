/* Every GEMM here runs on one kernel, which broadcasts a and takes b in panels of 16 columns. One
 * operand is small and stays in the L2 cache, while the large one is streamed once:
 * - If b is weights, b is the large one. Each panel is filled just before its use, from cache lines
 *   that the kernel prefetched while it worked on earlier panels.
 * - If a is transposed, as for a weight gradient, c is the large one. It is written along its rows.
 * Sums go through the depth in blocks whose size does not depend on how threads divide the work. */
#include "matmul/strided_gemm.h"

#include "format/matrix.h"
#include "matmul/codebooks.h"
#include "threads/parallel.h"

enum {
    DEPTH = 256,
    PACKED_DEPTH = 128, /* smaller, as a packed b is unpacked a whole block at a time */
    ROWS = 144,
    COLUMNS = 1024,
    UNIT_COLUMNS = 32,
    STRIP_COLUMNS = 64, /* columns of b that are prefetched together */
    /* The strides of the copies of a and c. The padding keeps their rows out of each other's cache
     * sets. */
    A_STRIDE = DEPTH + MK_PANEL,
    C_STRIDE = COLUMNS + MK_PANEL,
    TRANSPOSED_ROWS = 48,
    B_FLOATS = PACKED_DEPTH * MK_SUPERBLOCK,
    WIDEST = 512, /* the most columns of c in a block, if a is transposed */
};

struct buffer {
    _Alignas(MK_CACHE_LINE) float a[ROWS * A_STRIDE];
    float b[B_FLOATS], c[ROWS * C_STRIDE], widened[MK_SUPERBLOCK * MK_PANEL];
};

_Static_assert(TRANSPOSED_ROWS *DEPTH <= ROWS * A_STRIDE &&
                   TRANSPOSED_ROWS * WIDEST <= ROWS * C_STRIDE,
               "the buffer holds every block");

struct job {
    const struct mk_kernels *kernels;
    bool reference;
    const struct mk_gemm *gemms;
    int threads;
    struct buffer *buffers;
};

/* A rectangle of c. If b has a column order, the columns are counted in that order. */
struct block {
    int64_t row, rows, column, columns;
};

static int64_t column_count(const struct mk_gemm *g) {
    return g->packed && g->packed->reordered ? g->packed->kblocks * MK_KBLOCK : g->columns;
}

/* Hides the count from the compiler. Given a bound on it, compilers turn memcpy() into string
 * instructions, which are slow to start. */
static void copy_floats(float *restrict to, const float *restrict from, int64_t count) {
    __asm__("" : "+r"(count));
    memcpy(to, from, count * sizeof *to);
}

static void write_row(const struct mk_gemm *g, struct block block, bool add,
                      const float *restrict sums, float *restrict c) {
    int64_t step = g->c_column_stride;
    const int32_t *order = g->packed ? g->packed->column_order : NULL;
    if (step == 1 && !order) {
        if (!add) copy_floats(c + block.column, sums, block.columns);
        for (int64_t i = 0; add && i < block.columns; i++) c[block.column + i] += sums[i];
        return;
    }
    for (int64_t i = 0; i < block.columns; i++) {
        int64_t column = order ? order[block.column + i] : block.column + i;
        if (column >= 0) c[column * step] = add ? c[column * step] + sums[i] : sums[i];
    }
}

static void write_block(const struct mk_gemm *g, struct block block, bool add, const float *sums,
                        int64_t stride) {
    for (int64_t i = 0; i < block.rows; i++)
        write_row(g, block, add, sums + i * stride, g->c + (block.row + i) * g->c_stride);
}

static void fill_panel(const struct job *job, const struct mk_gemm *g, int64_t k, int64_t depth,
                       int64_t column, float *panel) {
    moekit_strided_view from = g->b;
    from.data = mk_view_at(&g->b, k, column);
    job->kernels->training.fill_panel(&from, depth, mk_min(MK_PANEL, g->columns - column), panel);
}

static struct mk_lookahead strip_at(const struct mk_gemm *g, int64_t k, int64_t column) {
    if (column >= g->columns) return (struct mk_lookahead){0};
    int64_t depth = mk_min(DEPTH, g->depth - k);
    int64_t columns = mk_min(STRIP_COLUMNS, g->columns - column);
    bool by_rows = g->b.column_stride < g->b.row_stride;
    int64_t step = by_rows ? g->b.column_stride : g->b.row_stride;
    if (step > MK_LINE) return (struct mk_lookahead){0};
    const uint8_t *start = mk_view_at(&g->b, k, column);
    return (struct mk_lookahead){.run = start,
                                 .run_bytes = (by_rows ? columns : depth) * step +
                                              (int64_t)((uintptr_t)start % MK_LINE),
                                 .stride = by_rows ? g->b.row_stride : g->b.column_stride,
                                 .runs = by_rows ? depth : columns};
}

/* Returns the strip of b to prefetch: the one that multiply_weights() takes next, or the first of
 * the next block. */
static struct mk_lookahead next_strip(const struct mk_gemm *g, struct block block, int64_t k,
                                      int64_t offset) {
    if (offset + STRIP_COLUMNS < block.columns)
        return strip_at(g, k, block.column + offset + STRIP_COLUMNS);
    if (k + DEPTH < g->depth) return strip_at(g, k + DEPTH, block.column);
    return strip_at(g, 0, block.column + block.columns);
}

static void prefetch_packed(const struct mk_packed *w, int64_t panel, int64_t step) {
    if (panel >= w->panels || w->indexed) return;
    int bits = w->layout.bits;
    int64_t kblocks = mk_min(MK_SUPER_KBLOCKS, w->kblocks - step);
    for (int plane = 0; plane < mk_plane_count(bits); plane++)
        for (int64_t at = 0; at < kblocks * mk_kblock_bytes(bits); at += MK_LINE)
            __builtin_prefetch(mk_kblock_codes(w, panel, step) + plane * w->plane_stride + at, 0,
                               2);
    int64_t end = w->panel_scale_bytes * (step + kblocks) / w->kblocks;
    for (int64_t at = w->panel_scale_bytes * step / w->kblocks; at < end; at += MK_LINE)
        __builtin_prefetch(w->scales + panel * w->panel_scale_bytes + at, 0, 2);
}

/* A packed matrix has its rows in vector lanes, so each 16 x 16 square of it is converted to f32
 * and then transposed. */
static void fill_from_packed(const struct job *job, const struct mk_packed *w, struct block block,
                             int64_t k, int64_t depth, struct buffer *buffer) {
    int64_t step = block.column / MK_KBLOCK;
    for (int64_t row = 0; row < depth; row += MK_PANEL) {
        int64_t panel = (k + row) / MK_PANEL;
        prefetch_packed(w, panel + 1, step);
        mk_widen(job->kernels, w, panel, step, buffer->widened);
        for (int64_t i = 0; i < block.columns; i += MK_PANEL) {
            moekit_strided_view square = mk_float_view(buffer->widened + i * MK_PANEL, 1, MK_PANEL);
            job->kernels->training.fill_panel(&square, mk_min(MK_PANEL, depth - row), MK_PANEL,
                                              buffer->b + i * depth + row * MK_PANEL);
        }
    }
}

static void finish_sums(const struct mk_gemm *g, struct block block, struct buffer *buffer) {
    float factor = g->packed ? g->packed->factor : 1;
    for (int64_t row = 0; factor != 1 && row < block.rows; row++)
        for (int64_t i = 0; i < block.columns; i++) buffer->c[row * C_STRIDE + i] *= factor;
    if (!g->bias.data) return;
    for (int64_t i = 0; i < block.columns; i++)
        buffer->a[i] = mk_load_number(g->bias.format, mk_view_at(&g->bias, 0, block.column + i));
    for (int64_t row = 0; row < block.rows; row++)
        for (int64_t i = 0; i < block.columns; i++) buffer->c[row * C_STRIDE + i] += buffer->a[i];
}

static void multiply_weights(const struct job *job, const struct mk_gemm *g, struct block block,
                             struct buffer *buffer) {
    struct mk_lookahead ahead = {0};
    struct mk_tiles tiles = {block.rows,           1,
                             .a = buffer->a,       .a_stride = A_STRIDE,
                             .a_step = 1,          .b = buffer->b,
                             .c_stride = C_STRIDE, .ahead = &ahead};
    moekit_strided_view source = g->b;
    if (!g->depth) memset(buffer->c, 0, block.rows * C_STRIDE * sizeof(float));
    for (int64_t k = 0; k < g->depth; k += tiles.depth) {
        tiles.depth = mk_min(g->packed ? PACKED_DEPTH : DEPTH, g->depth - k);
        tiles.add = k > 0;
        for (int64_t i = 0; i < block.rows; i++)
            copy_floats(buffer->a + i * A_STRIDE, g->a + (block.row + i) * g->a_stride + k,
                        tiles.depth);
        if (g->packed) fill_from_packed(job, g->packed, block, k, tiles.depth, buffer);
        for (int64_t i = 0; i < block.columns; i += MK_PANEL) {
            if (g->packed) {
                tiles.b = buffer->b + i * tiles.depth;
            } else {
                if (i % STRIP_COLUMNS == 0) ahead = next_strip(g, block, k, i);
                source.data = mk_view_at(&g->b, k, block.column + i);
                tiles.source = i + MK_PANEL <= block.columns ? &source : NULL;
                if (!tiles.source) fill_panel(job, g, k, tiles.depth, block.column + i, buffer->b);
            }
            tiles.c = buffer->c + i;
            job->kernels->training.multiply(&tiles);
        }
    }
    finish_sums(g, block, buffer);
    write_block(g, block, g->add, buffer->c, C_STRIDE);
}

static void multiply_transposed(const struct job *job, const struct mk_gemm *g, struct block whole,
                                struct buffer *buffer) {
    struct mk_lookahead ahead = {0};
    bool direct = g->c_column_stride == 1 && whole.columns % MK_PANEL == 0;
    struct mk_tiles tiles = {.panels = mk_ceil_div(whole.columns, MK_PANEL),
                             .a = buffer->a,
                             .a_stride = 1,
                             .a_step = TRANSPOSED_ROWS,
                             .b = buffer->b,
                             .c_stride = direct ? g->c_stride : WIDEST,
                             .ahead = &ahead};
    for (int64_t k = 0; k < g->depth || (k == 0 && !g->add); k += DEPTH) {
        tiles.depth = mk_min(DEPTH, g->depth - k);
        bool add = g->add || k > 0;
        tiles.add = add && direct;
        for (int64_t i = 0; tiles.depth && i < whole.columns; i += MK_PANEL)
            fill_panel(job, g, k, tiles.depth, whole.column + i, buffer->b + i * tiles.depth);
        for (struct block block = whole; block.row < whole.row + whole.rows;
             block.row += TRANSPOSED_ROWS) {
            tiles.rows = block.rows = mk_min(TRANSPOSED_ROWS, whole.row + whole.rows - block.row);
            for (int64_t i = 0; i < tiles.depth; i++)
                copy_floats(buffer->a + i * TRANSPOSED_ROWS,
                            g->a + (k + i) * g->a_stride + block.row, block.rows);
            tiles.c = direct ? g->c + block.row * g->c_stride + block.column : buffer->c;
            job->kernels->training.multiply(&tiles);
            if (!direct) write_block(g, block, add, buffer->c, WIDEST);
        }
    }
}

static void multiply_reference(const struct mk_gemm *g, struct block block) {
    for (int64_t row = block.row; row < block.row + block.rows; row++)
        for (int64_t i = block.column; i < block.column + block.columns; i++) {
            float *c = g->c + row * g->c_stride + i * g->c_column_stride;
            double sum = g->add ? *c : 0;
            if (g->bias.data) sum += mk_load_number(g->bias.format, mk_view_at(&g->bias, 0, i));
            for (int64_t k = 0; k < g->depth; k++)
                sum +=
                    (double)g->a[g->a_transposed ? k * g->a_stride + row : row * g->a_stride + k] *
                    mk_load_number(g->b.format, mk_view_at(&g->b, k, i));
            *c = (float)sum;
        }
}

/* Units of work cover c in bands. The units of a band have the same small operand, so a thread
 * takes neighbouring ones together. */
struct units {
    int64_t rows, columns; /* of one unit */
    int64_t in_band, count;
};

static struct units units_of(const struct mk_gemm *g) {
    if (!g->rows || !g->columns) return (struct units){0};
    struct units units = {TRANSPOSED_ROWS, g->packed ? MK_SUPERBLOCK : UNIT_COLUMNS, 0, 0};
    if (g->a_transposed) {
        int64_t fitting = B_FLOATS / mk_max(1, mk_min(DEPTH, g->depth));
        units.columns = fitting >= WIDEST ? WIDEST : fitting / MK_PANEL * MK_PANEL;
    } else {
        units.rows = mk_ceil_div(g->rows, mk_ceil_div(g->rows, ROWS));
    }
    int64_t down = mk_ceil_div(g->rows, units.rows);
    int64_t across = mk_ceil_div(column_count(g), units.columns);
    units.in_band = g->a_transposed ? down : across;
    units.count = down * across;
    return units;
}

/* Multiplies one block that starts at unit `begin` and stops by unit `end`. Returns how many units
 * it covered. */
static int64_t multiply_block(const struct job *job, const struct mk_gemm *g, struct units units,
                              int64_t begin, int64_t end, struct buffer *buffer) {
    int64_t band = begin / units.in_band;
    int64_t place = begin % units.in_band;
    int64_t count = mk_min(end - begin, units.in_band - place);
    if (!g->a_transposed) count = mk_min(count, g->packed ? 1 : COLUMNS / units.columns);
    struct block block = {band * units.rows, units.rows, place * units.columns,
                          count * units.columns};
    if (g->a_transposed)
        block = (struct block){place * units.rows, count * units.rows, band * units.columns,
                               units.columns};
    block.rows = mk_min(block.rows, g->rows - block.row);
    block.columns = mk_min(block.columns, column_count(g) - block.column);
    if (job->reference) multiply_reference(g, block);
    else if (g->a_transposed) multiply_transposed(job, g, block, buffer);
    else multiply_weights(job, g, block, buffer);
    return count;
}

static void multiply_units(const void *context, struct mk_range range) {
    const struct job *job = context;
    int64_t first = 0;
    for (const struct mk_gemm *g = job->gemms; first < range.end; g++) {
        struct units units = units_of(g);
        int64_t end = mk_min(range.end - first, units.count);
        for (int64_t unit = mk_max(range.begin - first, 0); unit < end;)
            unit += multiply_block(job, g, units, unit, end, &job->buffers[range.thread]);
        first += units.count;
    }
}

static void carve(void *object, struct mk_arena *arena) {
    struct job *job = object;
    job->buffers = MK_TAKE(arena, struct buffer, job->threads);
}

moekit_status mk_gemms(const struct mk_settings *settings, moekit_workspace *workspace,
                       const struct mk_gemm *gemms, int64_t count, moekit_error *error) {
    int64_t units = 0;
    for (int64_t i = 0; i < count; i++) units += units_of(&gemms[i]).count;
    if (!units) return MOEKIT_OK;
    struct job job = {&settings->kernels, settings->precision == MOEKIT_PRECISION_REFERENCE, gemms,
                      .threads = mk_workspace_threads(workspace, settings->threads)};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_MATMUL], carve, &job, error));
    mk_parallel(job.threads, units, multiply_units, &job);
    return MOEKIT_OK;
}
