/* Replays a file of recorded calls, one JSON object per line, through the public API of the shared
 * library. Indices must match exactly, and values to within a fraction of the largest. */
#include <json-c/json.h>
#include <math.h>
#include <moekit/moekit.h>
#include <moekit/ops.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 1 << 14 };

struct array {
    int64_t count;
    float values[MOST];
};

static moekit_error error;
static moekit_workspace *workspace;
static struct array a, b, c, got;

static json_object *field(json_object *object, const char *key) {
    return json_object_object_get(object, key);
}
static int64_t integer(json_object *object, const char *key) {
    return json_object_get_int64(field(object, key));
}
static float real(json_object *object, const char *key) {
    return (float)json_object_get_double(field(object, key));
}

/* Flattens a number, a list or a list of lists. */
static const float *read_array(json_object *object, const char *key, struct array *array) {
    json_object *outer = field(object, key);
    bool is_list = json_object_is_type(outer, json_type_array);
    array->count = 0;
    for (size_t i = 0; i < (is_list ? json_object_array_length(outer) : 1); i++) {
        json_object *inner = is_list ? json_object_array_get_idx(outer, i) : outer;
        bool nested = json_object_is_type(inner, json_type_array);
        for (size_t j = 0;
             j < (nested ? json_object_array_length(inner) : 1) && array->count < MOST; j++)
            array->values[array->count++] =
                (float)json_object_get_double(nested ? json_object_array_get_idx(inner, j) : inner);
    }
    return array->values;
}

static bool matches(const float *values, int64_t count, json_object *object, const char *key,
                    float share) {
    static struct array want;
    read_array(object, key, &want);
    float largest = 0;
    for (int64_t i = 0; i < want.count; i++) largest = fmaxf(largest, fabsf(want.values[i]));
    bool same = count == want.count;
    for (int64_t i = 0; same && i < count; i++)
        same = fabsf(values[i] - want.values[i]) <= share * largest;
    if (!same) snprintf(error.message, sizeof error.message, "'%s' differs", key);
    return same;
}

static bool rms_norm(json_object *call, const moekit_options *options) {
    read_array(call, "x", &a);
    read_array(call, "weight", &b);
    return !moekit_rms_norm(a.values, 1, a.count, b.values, b.count, real(call, "eps"), got.values,
                            &error) &&
           matches(got.values, a.count, call, "expected", 1e-5F);
}

static bool rope(json_object *call, const moekit_options *options) {
    read_array(call, "x", &a);
    return !moekit_rope(a.values, 1, a.count, integer(call, "rotary_dims"),
                        integer(call, "position"), real(call, "theta"), got.values, &error) &&
           matches(got.values, a.count, call, "expected", 1e-4F);
}

static bool dsa_scores(json_object *call, const moekit_options *options) {
    moekit_dsa_query query = moekit_default_dsa_query();
    query.queries = read_array(call, "queries", &a);
    query.head_weights = read_array(call, "head_weights", &b);
    query.heads = query.head_weight_count = b.count;
    query.head_dim = a.count / (b.count ? b.count : 1);
    read_array(call, "keys", &c);
    int64_t keys = (int64_t)json_object_array_length(field(call, "keys"));
    return !moekit_dsa_scores(options, workspace, &query, c.values, keys, c.count / keys,
                              got.values, &error) &&
           matches(got.values, keys, call, "expected", 1e-5F);
}

static bool dsa_select(json_object *call, const moekit_options *options) {
    static int64_t selected[MOST];
    int64_t keep = integer(call, "keep");
    float threshold = 0;
    read_array(call, "scores", &a);
    if (moekit_dsa_select(a.values, a.count, keep, selected, &threshold, &error)) return false;
    for (int64_t i = 0; i < keep; i++) got.values[i] = (float)selected[i];
    return matches(&threshold, 1, field(call, "expected"), "threshold", 0) &&
           matches(got.values, keep, field(call, "expected"), "selected", 0);
}

static bool sigmoid_route(json_object *call, const moekit_options *options) {
    static int32_t ids[MOEKIT_MAX_TOP_K];
    json_object *expected = field(call, "expected");
    moekit_routing routing = moekit_default_routing();
    routing.score = MOEKIT_SCORE_SIGMOID;
    routing.correction_bias = read_array(call, "bias", &b);
    routing.experts = b.count;
    routing.top_k = integer(call, "top_k");
    routing.renormalize = json_object_get_boolean(field(call, "normalise"));
    routing.scale = real(call, "scale");
    read_array(call, "logits", &a);
    if (moekit_scores(&routing, a.values, 1, got.values, c.values, &error) ||
        !matches(got.values, a.count, expected, "scores", 1e-5F) ||
        !matches(c.values, a.count, expected, "biased_scores", 1e-5F) ||
        moekit_route_logits(&routing, workspace, a.values, NULL, 1, ids, got.values, &error))
        return false;
    for (int64_t k = 0; k < routing.top_k; k++) c.values[k] = (float)ids[k];
    return matches(c.values, routing.top_k, expected, "experts", 0) &&
           matches(got.values, routing.top_k, expected, "weights", 1e-5F);
}

static bool matmul(json_object *call, const moekit_options *options) {
    static uint8_t bytes[MOST];
    json_object *stored = field(call, "matrix");
    read_array(stored, "bytes", &b);
    for (int64_t i = 0; i < b.count; i++) bytes[i] = (uint8_t)b.values[i];
    bool wide = !strcmp(json_object_get_string(field(call, "op")), "matmul_int8");
    moekit_matrix matrix =
        moekit_dense_matrix(wide ? MOEKIT_INT8 : MOEKIT_UINT4, integer(stored, "rows"),
                            integer(stored, "columns"), bytes);
    matrix.scales.data = read_array(stored, "scales", &c);
    matrix.group_columns = integer(stored, "group_size");
    read_array(call, "x", &a);
    int64_t tokens = (int64_t)json_object_array_length(field(call, "x"));
    moekit_linear *linear = NULL;
    bool passed = !moekit_linear_create(&matrix, options, &linear, &error) &&
                  !moekit_linear_apply(linear, workspace, a.values, tokens, a.count / tokens,
                                       got.values, &error) &&
                  matches(got.values, tokens * matrix.rows, call, "expected", 1e-5F);
    moekit_linear_free(linear);
    return passed;
}

static bool replay(json_object *call) {
    static const struct {
        const char *name;
        bool (*run)(json_object *call, const moekit_options *options);
    } operations[] = {{"rms_norm", rms_norm},          {"rope", rope},
                      {"dsa_scores", dsa_scores},      {"dsa_select", dsa_select},
                      {"matmul_int8", matmul},         {"matmul_int4", matmul},
                      {"sigmoid_route", sigmoid_route}};
    const char *name = json_object_get_string(field(call, "op"));
    for (size_t i = 0; name && i < sizeof operations / sizeof *operations; i++) {
        if (strcmp(name, operations[i].name) != 0) continue;
        moekit_options options = moekit_default_options();
        options.precision = MOEKIT_PRECISION_REFERENCE;
        bool passed = operations[i].run(call, &options);
        options.precision = MOEKIT_PRECISION_F32;
        for (int isa = 0; passed && (options.isa = moekit_isa_name(isa)) != NULL; isa++)
            passed = operations[i].run(call, &options);
        return passed;
    }
    snprintf(error.message, sizeof error.message, "no known operation");
    return false;
}

int main(int argc, char **argv) {
    FILE *file = argc == 2 ? fopen(argv[1], "r") : NULL;
    if (!file || moekit_workspace_create(&workspace, &error)) {
        fputs("usage: replay_primitives FILE.jsonl\n", stderr);
        return 2;
    }
    int lines = 0;
    int failed = 0;
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, file) > 0;) {
        json_object *call = json_tokener_parse(line);
        lines++;
        if (!replay(call)) {
            printf("FAIL  line %d: %s\n", lines, error.message);
            failed++;
        }
        json_object_put(call);
    }
    printf("%d passed, %d failed\n", lines - failed, failed);
    free(line);
    fclose(file);
    moekit_workspace_free(workspace);
    return failed || !lines;
}
