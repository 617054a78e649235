#include "nodes.h"

#include "buffer.h"
#include "weights.h"

bool is_view(node_t node) {
    return op_of(node) == OP_NONE || op_of(node) == OP_VIEW || op_of(node) == OP_RESHAPE ||
           op_of(node) == OP_PERMUTE || op_of(node) == OP_TRANSPOSE;
}

bool has_float_rows(node_t node) {
    return node->type == GGML_TYPE_F32 && node->nb[0] == sizeof(float);
}

bool is_expert_matmul(node_t node) {
    return op_of(node) == OP_MUL_MAT_ID && is_in_our_buffer(node->src[0]) &&
           is_stack(role_of(node->src[0])) && has_float_rows(node->src[1]);
}

float parameter(node_t node, int index) {
    float value;
    memcpy(&value, &node->op_params[index], sizeof value);
    return value;
}

bool is_constant(node_t node) {
    return op_of(node) == OP_NONE && node->type == GGML_TYPE_F32 && ggml_is_contiguous(node) &&
           node->buffer && ggml_backend_buffer_is_host(node->buffer) &&
           ggml_backend_buffer_get_usage(node->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

bool is_scale_lookup(node_t node) {
    if (op_of(node) == OP_GET_ROWS) node = node->src[0];
    if (op_of(node) != OP_REPEAT || node->ne[0] != 1 || op_of(node->src[0]) != OP_RESHAPE)
        return false;
    node_t scales = node->src[0]->src[0];
    return is_constant(scales) && strstr(scales->name, "_exps.scale");
}

static bool is_slot(node_t view, node_t whole, int64_t slot) {
    return op_of(view) == OP_VIEW && view->src[0] == whole && view->ne[0] == whole->ne[0] &&
           view->ne[1] == whole->ne[2] && view->ne[2] == 1 && view->nb[1] == whole->nb[2] &&
           view->view_offs == slot * whole->nb[1];
}

node_t summed_tensor(node_t node, int64_t *terms) {
    *terms = 1;
    if (op_of(node) == OP_VIEW)
        return node->src[0]->ne[1] == 1 && is_slot(node, node->src[0], 0) ? node->src[0] : NULL;
    if (op_of(node) == OP_CONT) {
        node_t view = node->src[0];
        return is_slot(view, view->src[0], 0) && ggml_are_same_shape(node, view) ? view->src[0]
                                                                                 : NULL;
    }
    if (op_of(node) != OP_ADD || op_of(node->src[1]) != OP_VIEW) return NULL;
    node_t whole = node->src[1]->src[0];
    for (node_t add = node; op_of(add) == OP_ADD; add = add->src[0]) ++*terms;
    for (int64_t slot = *terms - 1; slot > 0; slot--, node = node->src[0])
        if (!is_slot(node->src[1], whole, slot)) return NULL;
    return is_slot(node, whole, 0) ? whole : NULL;
}

node_t take(struct node_list *list, node_t node) {
    if (list->count < MAX_LISTED_NODES) list->nodes[list->count] = node;
    list->count++;
    return node->src[0];
}

bool is_listed(const struct node_list *list, node_t node) {
    for (int i = 0; i < list->count && i < MAX_LISTED_NODES; i++)
        if (list->nodes[i] == node) return true;
    return false;
}
