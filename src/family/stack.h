/* Turns tensors into sources. A stack is one matrix, or one matrix per expert along a leading
 * axis. */
#ifndef MK_FAMILY_STACK_H
#define MK_FAMILY_STACK_H

#include "family/scope.h"

struct mk_stack {
    struct mk_name stem;          /* what its tensors' names start with */
    int64_t count;                /* the length of the leading axis; 0 if there is none */
    bool transposed;              /* floats and scales are stored as [columns, rows] */
    bool flattened;               /* the leading axis and the next are one */
    struct mk_source first;       /* the first matrix, whose shape the tensors must match */
    int64_t steps[MK_PART_COUNT]; /* bytes from one matrix to the next */
};

struct mk_stack mk_stack_start(struct mk_name stem, int64_t count, int64_t rows, int64_t columns);

/* The calls below do nothing with a NULL tensor, and refuse one of another shape. Axes of length 1
 * do not count, since writers add and drop them freely. */

/* Unused axes are 0. */
struct mk_axes {
    int64_t sizes[MK_KEPT_NDIM];
};
#define MK_AXES(...) ((struct mk_axes){{__VA_ARGS__}})

bool mk_has_shape(const struct mk_tensor *tensor, struct mk_axes shape);
bool mk_check_shape(struct mk_scope *scope, const struct mk_tensor *tensor, struct mk_axes shape);

/* Refuses a type that is none of `types`, a text such as "U8 or F8_E8M0". */
void mk_check_type(struct mk_scope *scope, const struct mk_tensor *tensor, const char *types);
bool mk_has_type(const struct mk_tensor *tensor, const char *types);

#define MK_FLOAT_TYPES "F32, F16 or BF16"

/* Returns the format of a tensor, and refuses one that does not hold plain floats. */
moekit_format mk_float_format(struct mk_scope *scope, const struct mk_tensor *tensor);

/* Sets a part from a tensor that has been checked and has `rows` rows per matrix. */
void mk_set_part(struct mk_stack *stack, enum mk_part part, const struct mk_tensor *tensor,
                 moekit_format format, int64_t rows);

/* Checks that a tensor is [rows, columns] per matrix, in its own elements, and sets a part from
 * it. */
void mk_attach(struct mk_scope *scope, struct mk_stack *stack, enum mk_part part,
               const struct mk_tensor *tensor, moekit_format format, int64_t rows, int64_t columns);

/* The same for a tensor that is stored as [columns, rows]. */
void mk_attach_transposed(struct mk_scope *scope, struct mk_stack *stack, enum mk_part part,
                          const struct mk_tensor *tensor, moekit_format format, int64_t rows,
                          int64_t columns);

/* Sets a part that is one row of plain floats. */
void mk_attach_floats(struct mk_scope *scope, struct mk_stack *stack, enum mk_part part,
                      const struct mk_tensor *tensor, int64_t length);

/* Returns how many elements the tensor has per row of one matrix, and at least 1. */
int64_t mk_per_row(const struct mk_stack *stack, const struct mk_tensor *tensor);

struct mk_source mk_stack_matrix(const struct mk_stack *stack, int64_t index);

/* Returns half 0 or 1 of every matrix: its first or last rows, or its even or odd ones. */
struct mk_stack mk_stack_half(struct mk_scope *scope, const struct mk_stack *stack, int half,
                              bool interleaved);

/* Reads one matrix in any layout of the checkpoint's container. */
struct mk_source mk_read_matrix(struct mk_scope *scope, struct mk_name stem, int64_t rows,
                                int64_t columns);

/* Reads a tensor of plain floats as [1, length]. A NULL tensor gives an absent source. */
struct mk_source mk_read_vector(struct mk_scope *scope, const struct mk_tensor *tensor,
                                int64_t length);

/* Returns element `index` of a tensor of plain floats whose shape has been checked. This reads the
 * file. */
float mk_read_number(struct mk_scope *scope, const struct mk_tensor *tensor, int64_t index);

#endif
