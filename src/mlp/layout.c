#include "mlp/layout.h"

#include "base/numbers.h"
#include <stdio.h>
#include <stdlib.h>

enum { ROUTER_TENSORS = 2 };

static int64_t expert_tensors(const moekit_mlp_spec *spec) {
    return mk_mlp_last(spec) * MK_MLP_ROLES + 2;
}

static moekit_status check_size(const char *name, int64_t size, int64_t least, int64_t most,
                                moekit_error *error) {
    if (size <= most) return mk_check_range(name, size, least, most, error);
    return mk_fail(error, MOEKIT_ERR_LIMIT, "%s is %" PRId64 ", past the limit of %" PRId64, name,
                   size, most);
}

moekit_status mk_mlp_spec_complete(moekit_mlp_spec *spec, moekit_error *error) {
    MK_TRY(check_size("input", spec->input, 1, MOEKIT_MAX_DIMENSION, error));
    MK_TRY(check_size("hidden", spec->hidden, 1, MOEKIT_MAX_DIMENSION, error));
    MK_TRY(check_size("output", spec->output, 1, MOEKIT_MAX_DIMENSION, error));
    MK_TRY(check_size("hidden_layers", spec->hidden_layers, 0, MOEKIT_MLP_MAX_LAYERS, error));
    MK_TRY(check_size("experts", spec->experts, 1, MOEKIT_MAX_EXPERTS, error));
    MK_TRY(check_size("the number of top_k slots", spec->top_k, 1, MOEKIT_MAX_TOP_K, error));
    MK_TRY(mk_check_range("the number of top_k slots", spec->top_k, 1, spec->experts, error));
    if (spec->epsilon == 0) spec->epsilon = 1e-5F;
    if (!isnormal(spec->epsilon) || spec->epsilon < 0)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "epsilon is %g, not a normal number above 0",
                       spec->epsilon);
    MK_TRY(check_size("the number of tensors", mk_mlp_tensor_count(spec), 1, MOEKIT_MLP_MAX_TENSORS,
                      error));
    /* Within that limit, the count of floats cannot overflow. */
    return check_size("the number of parameters", mk_mlp_floats(spec), 1, MOEKIT_MLP_MAX_FLOATS,
                      error);
}

static struct mk_mlp_linear map_at(int64_t place, int64_t rows, int64_t columns) {
    int64_t bias = place + rows * columns;
    return (struct mk_mlp_linear){rows, columns, place, bias, bias + rows, bias + 2 * rows};
}

/* Returns the floats in an expert's linear layers and norms before that depth. */
static int64_t floats_before(const moekit_mlp_spec *spec, int64_t depth) {
    if (depth == 0) return 0;
    return spec->hidden * (spec->input + 3 + (depth - 1) * (spec->hidden + 3));
}

int64_t mk_mlp_expert_floats(const moekit_mlp_spec *spec) {
    return floats_before(spec, mk_mlp_last(spec)) + spec->output * (spec->hidden + 1);
}

static int64_t expert_place(const moekit_mlp_spec *spec, int64_t expert) {
    return spec->experts * (spec->input + 1) + expert * mk_mlp_expert_floats(spec);
}

int64_t mk_mlp_floats(const moekit_mlp_spec *spec) { return expert_place(spec, spec->experts); }

struct mk_mlp_linear mk_mlp_router(const moekit_mlp_spec *spec) {
    return map_at(0, spec->experts, spec->input);
}

struct mk_mlp_linear mk_mlp_linear(const moekit_mlp_spec *spec, int64_t expert, int64_t depth) {
    return map_at(expert_place(spec, expert) + floats_before(spec, depth),
                  depth == mk_mlp_last(spec) ? spec->output : spec->hidden,
                  depth == 0 ? spec->input : spec->hidden);
}

int64_t mk_mlp_tensor_count(const moekit_mlp_spec *spec) {
    return ROUTER_TENSORS + spec->experts * expert_tensors(spec);
}

struct mk_mlp_tensor mk_mlp_tensor(const moekit_mlp_spec *spec, int64_t index) {
    static const char *const kinds[MK_MLP_ROLES] = {"linear", "linear", "norm", "norm"};
    static const char *const ends[MK_MLP_ROLES] = {"weight", "bias", "weight", "bias"};
    struct mk_mlp_tensor tensor = {.parameter = moekit_default_mlp_parameter()};
    moekit_mlp_parameter *parameter = &tensor.parameter;
    if (index < ROUTER_TENSORS) {
        tensor.role = (enum mk_mlp_role)index;
        tensor.linear = mk_mlp_router(spec);
        snprintf(parameter->name, sizeof parameter->name, "router.%s", ends[tensor.role]);
    } else {
        int expert = (int)((index - ROUTER_TENSORS) / expert_tensors(spec));
        int within = (int)((index - ROUTER_TENSORS) % expert_tensors(spec));
        tensor.role = (enum mk_mlp_role)(within % MK_MLP_ROLES);
        tensor.linear = mk_mlp_linear(spec, expert, within / MK_MLP_ROLES);
        snprintf(parameter->name, sizeof parameter->name, "experts.%d.%s.%d.%s", expert,
                 kinds[tensor.role], within / MK_MLP_ROLES, ends[tensor.role]);
    }
    struct mk_mlp_linear linear = tensor.linear;
    tensor.place = (int64_t[]){linear.weight, linear.bias, linear.gain, linear.shift}[tensor.role];
    parameter->rows = linear.rows;
    parameter->columns = tensor.role == MK_MLP_WEIGHT ? linear.columns : 0;
    parameter->count = linear.rows * mk_max(1, parameter->columns);
    return tensor;
}

/* Returns the next number in a name, or 0. */
static int64_t next_number(const char **name, int64_t most) {
    char *end = NULL;
    int64_t number = strtoll(*name + strcspn(*name, "0123456789"), &end, 10);
    *name = end;
    return mk_min(number, most);
}

int64_t mk_mlp_tensor_index(const moekit_mlp_spec *spec, const char *name) {
    const char *rest = name;
    int64_t expert = next_number(&rest, spec->experts - 1);
    int64_t depth = next_number(&rest, mk_mlp_last(spec));
    int64_t first =
        name[0] == 'r' ? 0 : ROUTER_TENSORS + expert * expert_tensors(spec) + depth * MK_MLP_ROLES;
    for (int64_t i = first; i < mk_min(first + MK_MLP_ROLES, mk_mlp_tensor_count(spec)); i++)
        if (!strcmp(mk_mlp_tensor(spec, i).parameter.name, name)) return i;
    return -1;
}

moekit_status mk_mlp_check_finite(const moekit_mlp_spec *spec, const float *array,
                                  moekit_error *error) {
    int64_t floats = mk_mlp_floats(spec);
    int spoiled = 0;
    for (int64_t i = 0; i < floats; i++) spoiled |= !isfinite(array[i]); /* this vectorises */
    for (int64_t i = 0; spoiled && i < mk_mlp_tensor_count(spec); i++) {
        struct mk_mlp_tensor tensor = mk_mlp_tensor(spec, i);
        MK_TRY(mk_check_finite(tensor.parameter.name, array + tensor.place, tensor.parameter.count,
                               error));
    }
    return MOEKIT_OK;
}
