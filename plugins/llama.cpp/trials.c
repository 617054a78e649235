#include "trials.h"

#include "buffer.h"
#include "holding.h"
#include "operations.h"

enum { MAX_BLOCKS = 1024 };

static _Thread_local struct {
    struct trials totals;
    bool has_experts[MAX_BLOCKS];
} record;

/* The weight has an empty buffer. The rest have none, and are the results of no operation, which
 * tells a trial from the graph of a model that is only being estimated. */
const struct ggml_tensor *tried_weight(const struct ggml_tensor *node) {
    const struct ggml_tensor *weight = NULL;
    for (int i = 0; i < GGML_MAX_SRC && node->src[i]; i++) {
        const struct ggml_tensor *source = node->src[i];
        if (op_of(source) != OP_NONE || source->data) return NULL;
        if (source->buffer) weight = source;
    }
    return weight;
}

/* NULL for a tensor outside the blocks. */
static bool *flag_of_block(const struct ggml_tensor *tensor) {
    int64_t number;
    bool known = name_in_block(tensor, &number) && number >= 0 && number < MAX_BLOCKS;
    return known ? &record.has_experts[number] : NULL;
}

void trials_note(const struct ggml_tensor *node) {
    const struct ggml_tensor *weight = tried_weight(node);
    if (!weight || !is_in_our_buffer(weight)) return;
    if (!is_stack(role_of(weight))) {
        record.totals.other_bytes += (int64_t)ggml_nbytes(weight);
        return;
    }
    record.totals.stored_bytes += (int64_t)ggml_nbytes(weight);
    record.totals.packed_bytes += packed_bytes(weight);
    bool *flag = flag_of_block(weight);
    if (flag) *flag = true;
}

bool trials_want(const struct ggml_tensor *tensor) {
    const bool *flag = flag_of_block(tensor);
    return flag && *flag &&
           (strstr(tensor->name, "_exps.bias") || strstr(tensor->name, "_exps.scale"));
}

struct trials trials_so_far(void) {
    return record.totals;
}

struct trials trials_take(void) {
    struct trials totals = record.totals;
    memset(&record, 0, sizeof record);
    return totals;
}
