#include "operations.h"

#include <stdatomic.h>
#include <string.h>

enum { REMEMBERED = 256 };

#define AS_NAME(name) #name,

static enum op op_named(const char *name) {
    static const char *const names[] = {OPERATIONS(AS_NAME)};
    enum op op = 0;
    while (op < OP_OTHER && strcmp(names[op], name) != 0) op++;
    return op;
}

/* The host does not say how many operations it has, so each is looked up when a node first has it.
 */
enum op op_of(const struct ggml_tensor *node) {
    static atomic_uchar known[REMEMBERED]; /* by the host's number: ours plus one, or 0 */
    if ((unsigned)node->op >= REMEMBERED) return op_named(ggml_op_name(node->op));
    if (!known[node->op]) known[node->op] = (unsigned char)(op_named(ggml_op_name(node->op)) + 1);
    return known[node->op] - 1;
}

bool is_unary(const struct ggml_tensor *node, enum unary unary) {
    static const char *const names[] = {UNARY_OPERATIONS(AS_NAME)};
    return op_of(node) == OP_UNARY &&
           strcmp(ggml_unary_op_name(ggml_get_unary_op(node)), names[unary]) == 0;
}
