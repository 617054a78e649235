#include "supported_ops.h"

#include "buffer.h"
#include "offload.h"
#include "packing.h"
#include "pattern.h"
#include "resident.h"

bool is_dense_matmul(const struct ggml_tensor *node) {
    return op_of(node) == OP_MUL_MAT && is_in_our_buffer(node->src[0]) &&
           role_of(node->src[0]) == ROLE_DENSE && has_float_rows(node->src[1]);
}

/* Whether a node is an expert matmul, or a step from one towards the next or towards the sum. */
static bool follows_experts(const struct ggml_tensor *node) {
    for (; !is_expert_matmul(node); node = node->src[0]) {
        switch (op_of(node)) {
        case OP_ADD_ID:
        case OP_CLAMP:
        case OP_DIV:
        case OP_GLU:
        case OP_LOG:
        case OP_MUL:
        case OP_POOL_1D:
        case OP_RMS_NORM:
        case OP_SCALE:
        case OP_SQR:
        case OP_UNARY:
        case OP_VIEW: break;
        default: return false;
        }
        if (node->src[1] && is_in_our_buffer(node->src[1])) return false;
    }
    return !is_left_to_host(node);
}

bool supports_node(const struct ggml_tensor *node) {
    /* The scheduler aborts unless some back end accepts the weight tensors themselves. */
    if (is_view(node)) return is_in_our_buffer(node);
    if (is_dense_matmul(node)) return !is_left_to_host(node);
    if (is_scale_lookup(node) || takes_bonus(node)) return true;
    struct pattern pattern;
    if (pattern_match_merged_misses(node, &pattern)) offer_form(pattern.block, &pattern.form);
    if (is_expert_matmul(node)) note_top_k(node); /* a context schedules before it warms up */
    int64_t terms;
    const struct ggml_tensor *by_slot = summed_tensor(node, &terms);
    if (!by_slot) return follows_experts(node);

    /* A context schedules its whole graph before it computes any. Later, a callback or an adapter
     * may cut the graph, and the layer must be made from the first matmul alone. */
    if (pattern_match(node, &pattern)) offer_form(pattern.block, &pattern.form);
    return terms > 1 && follows_experts(by_slot); /* a lone slot's copy is the host's */
}
