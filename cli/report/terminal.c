#include "report/terminal.h"

#include "json.h"
#include "report/text.h"
#include "report/tier_text.h"

static void print_advice(const struct analysis *analysis) {
    printf("\n%71s\n%-9s%11s%10s%14s", "tokens/s, by disk GB/s", "for", "memory", "hit rate",
           "read a token");
    for (int d = 0; d < DISK_COUNT; d++) printf("%9g", disks[d].gb_per_second);
    for (int i = analysis->curve_count; i < analysis->point_count; i++) {
        const struct point *point = &analysis->points[i];
        const struct outcome *outcome = &point->outcomes[POLICY_MOEKIT];
        printf("\n%-9s%11s%10s%14s", purpose_text(point).text, memory_text(point->budget).text,
               percent_text(outcome->hit_rate).text, read_text(outcome).text);
        for (int d = 0; d < DISK_COUNT; d++) printf("%9s", speed_text(outcome, &disks[d]).text);
    }
    putchar('\n');
}

static void print_hit_rates(const char *purpose, const struct point *point) {
    printf("%-9s%11s", purpose, memory_text(point->budget).text);
    for (int policy = 0; policy < POLICY_COUNT; policy++)
        printf("%10s", percent_text(point->outcomes[policy].hit_rate).text);
    putchar('\n');
}

static void print_policies(const struct analysis *analysis) {
    printf("\n%-9s%11s", "hit rate", "memory");
    for (int policy = 0; policy < POLICY_COUNT; policy++)
        printf("%10s", policy_names[policy].label);
    putchar('\n');
    for (int i = 0; i < analysis->curve_count; i++)
        if (analysis->points[i].budget % (2 * analysis->curve_step) == 0 ||
            i + 1 == analysis->curve_count)
            print_hit_rates("", &analysis->points[i]);
    if (analysis->asked) print_hit_rates(purpose_text(analysis->asked).text, analysis->asked);
}

void print_report(const struct analysis *analysis, const char *trace, const char *page) {
    printf("%s: ", printable(trace).text);
    write_overview(stdout, &analysis->load);
    if (analysis->point_count) {
        print_advice(analysis);
        print_policies(analysis);
    }
    putchar('\n');
    write_caveats(stdout, analysis, "", "\n");
    if (analysis->tiers.tokens) write_tiers(stdout, &analysis->tiers, false);
    printf("Wrote %s\n", printable(page).text);
}

static json_object *json_outcome(const struct load *load, const struct outcome *outcome) {
    json_object *object = json_object_new_object();
    int64_t hits = llround(outcome->hit_rate * (double)load_repeats(load));
    put_real(object, "hit_rate", outcome->hit_rate);
    put_integer(object, "hits", hits);
    put_integer(object, "misses", load->requests - hits);
    put_real(object, "bytes_per_token", outcome->bytes_per_token);
    return object;
}

static json_object *json_point(const struct load *load, const struct point *point) {
    json_object *object = json_object_new_object();
    if (point->target_percent) put_real(object, "target", point->target_percent / 100.0);
    put_integer(object, "budget", point->budget);
    for (int policy = 0; policy < POLICY_COUNT; policy++)
        json_object_object_add(object, policy_names[policy].key,
                               json_outcome(load, &point->outcomes[policy]));
    json_object *speeds = json_object_new_array();
    for (int d = 0; d < DISK_COUNT; d++) {
        json_object *speed = json_object_new_object();
        put_real(speed, "gb_per_s", disks[d].gb_per_second);
        put_real(speed, "tokens_per_s",
                 tokens_per_second(&point->outcomes[POLICY_MOEKIT], &disks[d]));
        json_object_array_add(speeds, speed);
    }
    json_object_object_add(object, "disks", speeds);
    return object;
}

static json_object *json_points(const struct load *load, const struct point *points, int count) {
    json_object *list = json_object_new_array();
    for (int i = 0; points && i < count; i++)
        json_object_array_add(list, json_point(load, &points[i]));
    return list;
}

static json_object *json_layer(const struct layer_load *layer) {
    json_object *object = json_object_new_object();
    put_integer(object, "index", layer->shape.index);
    put_integer(object, "tokens", layer->tokens);
    put_real(object, "top_quarter_share", layer->top_quarter_share);
    json_object *picks = json_object_new_array();
    for (int64_t e = 0; e < layer->shape.experts; e++)
        json_object_array_add(picks, json_object_new_int64(layer->experts[e].picks));
    json_object_object_add(object, "picks", picks);
    return object;
}

void print_json_report(const struct analysis *analysis, const char *trace, const char *page) {
    const struct load *load = &analysis->load;
    json_object *object = json_object_new_object();
    put_text(object, "trace", printable(trace).text);
    put_text(object, "page", printable(page).text);
    put_integer(object, "tokens", load->tokens);
    put_integer(object, "calls", load->calls);
    put_integer(object, "requests", load->requests);
    put_integer(object, "experts", load->declared);
    put_integer(object, "expert_bytes", load->declared_bytes);
    put_integer(object, "used_experts", load->used);
    put_integer(object, "used_bytes", load->used_bytes);
    put_integer(object, "sampled_one_in", analysis->sample_stride);
    json_object_object_add(object, "memory",
                           analysis->asked ? json_point(load, analysis->asked) : NULL);
    json_object_object_add(object, "targets", json_points(load, analysis->targets, TARGET_COUNT));
    json_object_object_add(object, "curve",
                           json_points(load, analysis->points, analysis->curve_count));
    json_object_object_add(object, "tiers",
                           analysis->tiers.tokens ? json_tiers(&analysis->tiers) : NULL);
    json_object *layers = json_object_new_array();
    for (int64_t i = 0; i < load->layer_count; i++)
        json_object_array_add(layers, json_layer(&load->layers[i]));
    json_object_object_add(object, "layers", layers);
    print_json(object);
}
