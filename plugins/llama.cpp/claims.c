#include "claims.h"

#include "buffer.h"
#include "packing.h"
#include "pattern.h"

bool is_dense_product(const struct ggml_tensor *node) {
    return node->op == GGML_OP_MUL_MAT && is_held(node->src[0]) &&
           role_of(node->src[0]) == ROLE_DENSE && has_float_rows(node->src[1]);
}

/* Whether a node is an expert product, or a step from one towards the next or towards the sum. */
static bool follows_experts(const struct ggml_tensor *node) {
    for (; !is_expert_product(node); node = node->src[0]) {
        switch (node->op) {
        case GGML_OP_ADD_ID:
        case GGML_OP_CLAMP:
        case GGML_OP_DIV:
        case GGML_OP_GLU:
        case GGML_OP_LOG:
        case GGML_OP_MUL:
        case GGML_OP_POOL_1D:
        case GGML_OP_SCALE:
        case GGML_OP_SQR:
        case GGML_OP_UNARY:
        case GGML_OP_VIEW: break;
        default: return false;
        }
        if (node->src[1] && is_held(node->src[1])) return false;
    }
    return true;
}

bool claims(const struct ggml_tensor *node) {
    /* The scheduler aborts unless someone accepts the held tensors themselves. */
    if (is_view(node)) return is_held(node);
    if (is_dense_product(node) || is_scale_lookup(node)) return true;
    if (is_expert_product(node)) note_top_k(node); /* a context schedules before it warms up */
    int64_t terms;
    const struct ggml_tensor *slots = summed_tensor(node, &terms);
    if (!slots) return follows_experts(node);

    /* A context schedules its whole graph before it computes any. Later, a callback or an adapter
     * may cut the graph, and the layer must be made from the first product alone. */
    struct pattern pattern;
    if (pattern_match(node, &pattern)) offer_recipe(pattern.block, &pattern.recipe);
    return follows_experts(slots);
}
