#include "report/tier_text.h"

#include "report/text.h"

static const char *const tier_names[TIER_COUNT] = {"device", "RAM", "disk"};
static const char *const tier_keys[TIER_COUNT] = {"device", "ram", "disk"};
static const char *const placement_keys[PLACEMENT_COUNT] = {"moekit", "lru", "fixed"};

enum { COLUMNS = 4 };

/* A row may end early, with NULL. */
static void write_row(FILE *stream, bool html, bool head, const char *const cells[COLUMNS]) {
    if (head) fputs(html ? "<div class='scroll'><table>\n<thead>" : "\n", stream);
    fputs(html ? "<tr>" : "", stream);
    for (int i = 0; i < COLUMNS && cells[i]; i++)
        if (html) fprintf(stream, head || !i ? "<th>%s</th>" : "<td>%s</td>", cells[i]);
        else fprintf(stream, i ? "%13s" : "%-22s", cells[i]);
    fputs(!html ? "\n" : head ? "</tr></thead>\n<tbody>\n" : "</tr>\n", stream);
}

#define HEAD(...) write_row(stream, html, true, (const char *[COLUMNS]){__VA_ARGS__})
#define ROW(...) write_row(stream, html, false, (const char *[COLUMNS]){__VA_ARGS__})

static void end_table(FILE *stream, bool html) {
    if (html) fputs("</tbody>\n</table></div>\n", stream);
}

void write_tiers(FILE *stream, const struct tiers *tiers, bool html) {
    const struct machine *machine = &tiers->machine;
    const int64_t budgets[TIER_COUNT] = {
        machine->device_budget, machine->ram_budget ? machine->ram_budget : MOEKIT_UNLIMITED,
        MOEKIT_UNLIMITED};
    const double speeds[TIER_COUNT] = {machine->gb_per_second[MK_DEVICE],
                                       machine->gb_per_second[MK_CPU], machine->disk_gb_per_second};
    HEAD("Tier", "Memory", "GB/s", "Requests");
    for (int tier = 0; tier < TIER_COUNT; tier++)
        ROW(tier_names[tier], memory_text(budgets[tier]).text, rate_text(speeds[tier]).text,
            percent_text(tiers->shares[tier]).text);
    end_table(stream, html);
    HEAD("On the device", "moekit", "LRU", "Fixed");
    ROW("hit rate", percent_text(tiers->hit_rates[PLACEMENT_MOEKIT]).text,
        percent_text(tiers->hit_rates[PLACEMENT_LRU]).text,
        percent_text(tiers->hit_rates[PLACEMENT_FIXED]).text);
    end_table(stream, html);
    HEAD("Predicted tokens/s", "With device", "CPU alone");
    ROW("decoding", rate_text(tiers->with_device.decoding).text,
        rate_text(tiers->cpu_alone.decoding).text);
    ROW("prompt of 4,096", rate_text(tiers->with_device.prompt).text,
        rate_text(tiers->cpu_alone.prompt).text);
    end_table(stream, html);
    fprintf(stream,
            "%sThe device holds %s experts and uploads %.1f a token, over a bus of %g GB/s.\n"
            "These figures are of the trace's last %s decoded tokens. The speeds are a\n"
            "prediction for the experts alone, without attention, and no measurement.%s\n",
            html ? "<p class='note'>" : "\n", count_text(tiers->slots).text,
            tiers->uploads_per_token, machine->gb_per_second[MK_BUS],
            count_text(tiers->tokens).text, html ? "</p>" : "");
}

static json_object *json_reals(const char *const *keys, const double *values, int count) {
    json_object *object = json_object_new_object();
    for (int i = 0; i < count; i++) put_real(object, keys[i], values[i]);
    return object;
}

static json_object *json_prediction(struct prediction prediction) {
    return json_reals((const char *[]){"decoding", "prompt"},
                      (double[]){prediction.decoding, prediction.prompt}, 2);
}

json_object *json_tiers(const struct tiers *tiers) {
    json_object *object = json_object_new_object();
    put_integer(object, "slots", tiers->slots);
    put_integer(object, "tokens", tiers->tokens);
    put_real(object, "uploads_per_token", tiers->uploads_per_token);
    json_object_object_add(object, "requests", json_reals(tier_keys, tiers->shares, TIER_COUNT));
    json_object_object_add(object, "hit_rates",
                           json_reals(placement_keys, tiers->hit_rates, PLACEMENT_COUNT));
    json_object_object_add(object, "with_device", json_prediction(tiers->with_device));
    json_object_object_add(object, "cpu_alone", json_prediction(tiers->cpu_alone));
    return object;
}
