#include "cluster/wire.h"

#include "experts/sums.h"

static bool is_bf16(const moekit_layer *layer) {
    return layer->settings.precision == MOEKIT_PRECISION_BF16;
}

static bool is_reference(const moekit_layer *layer) {
    return layer->settings.precision == MOEKIT_PRECISION_REFERENCE;
}

/* A token is sent in each int8 form that some routed expert reads. */
static int64_t sent_bytes(const moekit_layer *layer, enum mk_form form) {
    if (!(layer->routed.input_needs.forms >> form & 1)) return 0;
    return mk_form_bytes(form, mk_ceil_div(mk_wire_width(layer), MK_KBLOCK));
}

int64_t mk_wire_token_bytes(const moekit_layer *layer) {
    if (is_bf16(layer)) return mk_wire_width(layer) * 2;
    if (layer->routed.reads_floats) return mk_wire_width(layer) * 4;
    int64_t bytes = 0;
    for (int form = 0; form < MK_FORMS; form++) bytes += sent_bytes(layer, form);
    return bytes;
}

void mk_wire_pack(const moekit_layer *layer, const float *x, const struct mk_activations *rows,
                  int64_t row, uint8_t *token) {
    if (is_bf16(layer)) {
        for (int64_t i = 0; i < mk_wire_width(layer); i++)
            ((uint16_t *)token)[i] = mk_to_bf16(x[i]);
    } else if (layer->routed.reads_floats) {
        memcpy(token, x, mk_wire_width(layer) * sizeof *x);
    } else {
        mk_activations_set(&layer->settings, rows, row, x);
        for (int form = 0; form < MK_FORMS; form++) {
            int64_t bytes = sent_bytes(layer, form);
            if (bytes) memcpy(token, mk_activation_form(rows, form, row), bytes);
            token += bytes;
        }
    }
}

void mk_wire_unpack(const moekit_layer *layer, const void *token, const struct mk_activations *rows,
                    int64_t row) {
    if (is_bf16(layer)) {
        for (int64_t first = 0; first < mk_wire_width(layer); first += MK_SUPERBLOCK) {
            float run[MK_SUPERBLOCK];
            int64_t count = mk_min(MK_SUPERBLOCK, mk_wire_width(layer) - first);
            for (int64_t i = 0; i < count; i++)
                run[i] = mk_from_bf16(((const uint16_t *)token)[first + i]);
            mk_activations_write(&layer->settings, rows, row, first, count, run);
        }
    } else if (layer->routed.reads_floats) {
        mk_activations_set(&layer->settings, rows, row, token);
    } else {
        for (int form = 0; form < MK_FORMS; form++) {
            int64_t bytes = sent_bytes(layer, form);
            if (bytes) memcpy(mk_activation_form(rows, form, row), token, bytes);
            token = (const uint8_t *)token + bytes;
        }
    }
}

/* In bf16 precision an expert's output is rounded after its routing weight is applied, unless a
 * bias or a norm comes before the weight. */
bool mk_wire_is_narrow(const moekit_layer *layer, int64_t requests) {
    return is_bf16(layer) && !layer->routed.weight_after_down && requests == 1;
}

int64_t mk_wire_sum_bytes(const moekit_layer *layer, bool narrow) {
    return mk_wire_width(layer) * (narrow ? 2 : is_reference(layer) ? 8 : 4);
}

static void add_doubles(const struct mk_sum *sums, int64_t count, int64_t width, float *y) {
    for (int64_t i = 0; i < width; i++) {
        double total = y[i];
        for (int64_t k = 0; k < count; k++) {
            double term = 0;
            memcpy(&term, sums[k].values + i * sizeof term, sizeof term);
            total += term;
        }
        y[i] = (float)total;
    }
}

static void add_floats(const struct mk_sum *sum, int64_t width, float *restrict y) {
    const uint8_t *values = sum->values;
    if (sum->narrow)
        for (int64_t i = 0; i < width; i++) y[i] += mk_from_bf16(mk_load_u16(values + 2 * i));
    else
        for (int64_t i = 0; i < width; i++) y[i] += mk_load_f32(values + 4 * i);
}

void mk_wire_add(const moekit_layer *layer, float start, const struct mk_sum *sums, int64_t count,
                 float *y) {
    int64_t width = mk_wire_width(layer);
    for (int64_t i = 0; i < width; i++) y[i] = start;
    if (is_reference(layer)) add_doubles(sums, count, width, y);
    else
        for (int64_t k = 0; k < count; k++) add_floats(&sums[k], width, y);
    mk_finish_sums(layer, y, width);
}
