#include "family/stack.h"

#include "base/numbers.h"
#include "format/format.h"

struct mk_stack mk_stack_start(struct mk_name stem, int64_t count, int64_t rows, int64_t columns) {
    struct mk_stack stack = {.stem = stem, .count = count};
    stack.first.matrix = moekit_dense_matrix(MOEKIT_F32, rows, columns, NULL);
    return stack;
}

bool mk_has_shape(const struct mk_tensor *tensor, struct mk_axes shape) {
    if (!tensor || tensor->ndim > MK_KEPT_NDIM) return false;
    int axis = 0;
    for (int i = 0; i < MK_KEPT_NDIM; i++) {
        if (shape.sizes[i] <= 1) continue;
        while (axis < tensor->ndim && tensor->shape[axis] == 1) axis++;
        if (axis == tensor->ndim || tensor->shape[axis++] != shape.sizes[i]) return false;
    }
    while (axis < tensor->ndim && tensor->shape[axis] == 1) axis++;
    return axis == tensor->ndim;
}

/* Formats a shape in the order in which the container's own tools list the axes. */
static struct mk_name show_shape(const struct mk_scope *scope, const int64_t *sizes, int ndim) {
    if (ndim > MK_KEPT_NDIM) return mk_name("%d axes", ndim);
    bool fastest_first = scope->catalog->checkpoint.container == MK_GGUF;
    struct mk_name shown = {""};
    for (int i = 0; i < ndim; i++)
        shown = mk_name("%s%s%" PRId64, shown.text, i ? ", " : "",
                        sizes[fastest_first ? ndim - 1 - i : i]);
    return shown;
}

bool mk_check_shape(struct mk_scope *scope, const struct mk_tensor *tensor, struct mk_axes shape) {
    if (!tensor) return false;
    if (mk_has_shape(tensor, shape)) return true;
    int ndim = 0;
    for (int i = 0; i < MK_KEPT_NDIM; i++)
        if (shape.sizes[i]) shape.sizes[ndim++] = shape.sizes[i];
    struct mk_name found = show_shape(scope, tensor->shape, tensor->ndim);
    struct mk_name wanted = show_shape(scope, shape.sizes, ndim);
    mk_refuse(scope, MOEKIT_ERR_FORMAT,
              "tensor '%s' has shape [%s], but the model's configuration calls for [%s]",
              tensor->name, found.text, wanted.text);
    return false;
}

bool mk_has_type(const struct mk_tensor *tensor, const char *types) {
    for (const char *word = types; *word; word += strspn(word, ", ")) {
        size_t length = strcspn(word, ", ");
        bool is_type = word[0] != 'o'; /* the word is not "or" */
        if (is_type && strlen(tensor->type) == length && memcmp(word, tensor->type, length) == 0)
            return true;
        word += length;
    }
    return false;
}

void mk_check_type(struct mk_scope *scope, const struct mk_tensor *tensor, const char *types) {
    if (tensor && !mk_has_type(tensor, types))
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED, "tensor '%s' has dtype %s, but must be %s",
                  tensor->name, tensor->type, types);
}

moekit_format mk_float_format(struct mk_scope *scope, const struct mk_tensor *tensor) {
    mk_check_type(scope, tensor, MK_FLOAT_TYPES);
    return tensor && mk_scope_ok(scope) ? (moekit_format)tensor->format : MOEKIT_F32;
}

void mk_set_part(struct mk_stack *stack, enum mk_part part, const struct mk_tensor *tensor,
                 moekit_format format, int64_t rows) {
    stack->steps[part] = tensor->bytes / mk_max(stack->count, 1);
    stack->first.places[part] = (struct mk_place){tensor->file, tensor->offset};
    *mk_matrix_part(&stack->first.matrix, part) =
        (moekit_strided_view){.format = format, .row_stride = stack->steps[part] / rows};
}

static struct mk_axes axes_of(const struct mk_stack *stack, int64_t rows, int64_t columns) {
    return stack->flattened ? MK_AXES(stack->count * rows, columns)
                            : MK_AXES(stack->count, rows, columns);
}

void mk_attach(struct mk_scope *scope, struct mk_stack *stack, enum mk_part part,
               const struct mk_tensor *tensor, moekit_format format, int64_t rows,
               int64_t columns) {
    if (mk_check_shape(scope, tensor, axes_of(stack, rows, columns)))
        mk_set_part(stack, part, tensor, format, rows);
}

void mk_attach_transposed(struct mk_scope *scope, struct mk_stack *stack, enum mk_part part,
                          const struct mk_tensor *tensor, moekit_format format, int64_t rows,
                          int64_t columns) {
    if (!mk_check_shape(scope, tensor, axes_of(stack, columns, rows))) return;
    mk_set_part(stack, part, tensor, format, columns);
    moekit_strided_view *view = mk_matrix_part(&stack->first.matrix, part);
    view->column_stride = view->row_stride;
    view->row_stride /= rows;
}

void mk_attach_floats(struct mk_scope *scope, struct mk_stack *stack, enum mk_part part,
                      const struct mk_tensor *tensor, int64_t length) {
    moekit_format format = mk_float_format(scope, tensor);
    if (mk_check_shape(scope, tensor, MK_AXES(stack->count, length)))
        mk_set_part(stack, part, tensor, format, 1);
}

int64_t mk_per_row(const struct mk_stack *stack, const struct mk_tensor *tensor) {
    if (!tensor) return 1;
    return mk_max(tensor->elements / mk_max(stack->count, 1) / stack->first.matrix.rows, 1);
}

struct mk_source mk_stack_matrix(const struct mk_stack *stack, int64_t index) {
    struct mk_source source = stack->first;
    for (int part = 0; part < MK_PART_COUNT; part++)
        source.places[part].offset += index * stack->steps[part];
    return source;
}

/* The fewest rows of the matrix that fill whole rows of a part's view, and how many they fill. */
struct row_block {
    int64_t rows, view_rows;
};

static struct row_block row_block(const moekit_matrix *matrix, enum mk_part part) {
    if (part == MK_WEIGHTS)
        return (struct row_block){matrix->weights.format == MOEKIT_AWQ4 ? 8 : 1, 1};
    if (part != MK_OFFSETS || matrix->offsets.format != MOEKIT_I32)
        return (struct row_block){mk_max(matrix->group_rows, 1), 1};
    int bits = mk_format(matrix->weights.format)->layout.bits;
    return 32 % bits ? (struct row_block){32, bits} : (struct row_block){32 / bits, 1};
}

static void halve_rows(struct mk_scope *scope, struct mk_stack *stack, enum mk_part part, int half,
                       bool interleaved) {
    moekit_matrix *matrix = &stack->first.matrix;
    moekit_strided_view *view = mk_matrix_part(matrix, part);
    struct row_block block = row_block(matrix, part);
    bool one_for_all = part == MK_SCALES && block.rows >= matrix->rows;
    if (!stack->first.places[part].file || one_for_all) return;
    int64_t first_row = interleaved ? 1 : matrix->rows / 2;
    if (first_row % block.rows != 0) {
        struct mk_name name = mk_full_name(scope, stack->stem.text, "");
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "the gate and up rows of '%s' share quantisation blocks of %" PRId64 " rows",
                  name.text, block.rows);
    }
    stack->first.places[part].offset +=
        half * (first_row / block.rows) * block.view_rows * view->row_stride;
    if (interleaved) view->row_stride *= 2;
}

struct mk_stack mk_stack_half(struct mk_scope *scope, const struct mk_stack *stack, int half,
                              bool interleaved) {
    struct mk_stack result = *stack;
    moekit_matrix *matrix = &result.first.matrix;
    halve_rows(scope, &result, MK_WEIGHTS, half, interleaved);
    halve_rows(scope, &result, MK_SCALES, half, interleaved);
    halve_rows(scope, &result, MK_OFFSETS, half, interleaved);
    int64_t bias_bytes = matrix->bias.row_stride / matrix->rows;
    matrix->rows /= 2;
    matrix->group_rows = mk_min(matrix->group_rows, matrix->rows);
    result.first.places[MK_BIAS].offset += half * bias_bytes * (interleaved ? 1 : matrix->rows);
    if (interleaved) matrix->bias.column_stride = 2 * bias_bytes;
    return result;
}

struct mk_source mk_read_matrix(struct mk_scope *scope, struct mk_name stem, int64_t rows,
                                int64_t columns) {
    struct mk_stack stack = mk_stack_start(stem, 0, rows, columns);
    scope->catalog->dialect->read_matrix(scope, &stack);
    return stack.first;
}

struct mk_source mk_read_vector(struct mk_scope *scope, const struct mk_tensor *tensor,
                                int64_t length) {
    if (!tensor) return (struct mk_source){0};
    struct mk_stack stack = mk_stack_start(mk_name("%s", tensor->name), 0, 1, length);
    mk_attach_floats(scope, &stack, MK_WEIGHTS, tensor, length);
    return stack.first;
}

float mk_read_number(struct mk_scope *scope, const struct mk_tensor *tensor, int64_t index) {
    moekit_format format = mk_float_format(scope, tensor);
    if (!mk_scope_ok(scope)) return 1;
    uint8_t bytes[sizeof(float)] = {0};
    int64_t size = moekit_row_bytes(format, 1);
    scope->status =
        mk_file_read(tensor->file, tensor->offset + index * size, size, bytes, scope->error);
    if (format == MOEKIT_F32) return mk_load_f32(bytes);
    return (format == MOEKIT_F16 ? mk_from_f16 : mk_from_bf16)(mk_load_u16(bytes));
}
