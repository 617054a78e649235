/* Fills in assets/report.html. There, {{name}} stands for a part, and what lies between {{#name}}
 * and {{/name}} appears only if that condition holds. */
#include "report/page.h"

#include "base/numbers.h"
#include "os/paths.h"
#include "report/text.h"
#include "report/tier_text.h"

extern const char asset_report_html[], asset_style_css[], asset_heat_map_js[];

/* Past this, only the sorted map is drawn, whose size does not grow with a layer's experts. */
enum { MOST_CELLS = 1 << 16 };

/* Past this many experts a layer, cells in order of id look like noise. */
enum { MOST_EXPERTS_BY_ID = 128 };

/* A page gets passed on, so it names the trace without its folders. */
static void write_trace_name(FILE *stream, const struct page *page) {
    struct printable name = printable(mk_base_name(page->trace));
    for (const char *text = name.text; *text; text++)
        if (strchr("&<>\"'", *text)) fprintf(stream, "&#%d;", *text);
        else fputc(*text, stream);
}

static void write_page_overview(FILE *stream, const struct page *page) {
    write_overview(stream, &page->analysis->load);
}

static void write_page_caveats(FILE *stream, const struct page *page) {
    write_caveats(stream, page->analysis, "<p class='note'>", "</p>\n");
}

static void write_page_tiers(FILE *stream, const struct page *page) {
    write_tiers(stream, &page->analysis->tiers, true);
}

static void write_targets(FILE *stream, const struct page *page) {
    for (int i = 0; i < TARGET_COUNT; i++) {
        if (i) fputs(i + 1 == TARGET_COUNT ? " and " : ", ", stream);
        fprintf(stream, "%d%%", page->analysis->targets[i].target_percent);
    }
}

/* Each has a function, or a text, or else a number. */
static const struct part {
    const char *name;
    page_part *write;
    const char *text;
    int number;
} parts[] = {
    {"style", .text = asset_style_css},
    {"script", .text = asset_heat_map_js},
    {"disk_count", .number = DISK_COUNT},
    {"policy_count", .number = POLICY_COUNT},
    {"trace", .write = write_trace_name},
    {"overview", .write = write_page_overview},
    {"caveats", .write = write_page_caveats},
    {"tiers", .write = write_page_tiers},
    {"targets", .write = write_targets},
    {"disk_heads", .write = write_disk_heads},
    {"policy_heads", .write = write_policy_heads},
    {"advice_rows", .write = write_advice_rows},
    {"curve_rows", .write = write_curve_rows},
    {"layer_rows", .write = write_layer_rows},
    {"legend", .write = write_legend},
    {"chart", .write = write_chart},
    {"map_by_id", .write = write_map_by_id},
    {"map_by_load", .write = write_map_by_load},
    {"picks", .write = write_picks},
    {"scale", .write = write_scale},
};

static void write_part(FILE *stream, const struct page *page, const char *name) {
    for (const struct part *part = parts; part < parts + MK_COUNT(parts); part++) {
        if (strcmp(name, part->name) != 0) continue;
        if (part->write) part->write(stream, page);
        else if (part->text) fputs(part->text, stream);
        else fprintf(stream, "%d", part->number);
        return;
    }
    fprintf(stream, "{{%s}}", name); /* a misspelt name shows, and fails a test */
}

static bool holds(const struct page *page, const char *condition) {
    const struct load *load = &page->analysis->load;
    const struct {
        const char *name;
        bool holds;
    } conditions[] = {
        {"simulated", page->analysis->point_count > 0},
        {"device", page->analysis->tiers.tokens > 0},
        {"every_cell", load->expert_places - load->layer_count <= MOST_CELLS},
        {"few_experts", load->most_experts <= MOST_EXPERTS_BY_ID},
        {"many_experts", load->most_experts > MOST_EXPERTS_BY_ID},
    };
    for (int i = 0; i < MK_COUNT(conditions); i++)
        if (!strcmp(condition, conditions[i].name)) return conditions[i].holds;
    return false;
}

void write_page(FILE *stream, const struct page *page) {
    const char *text = asset_report_html;
    for (const char *tag = NULL; (tag = strstr(text, "{{"));) {
        fwrite(text, 1, tag - text, stream);
        const char *end = strstr(tag, "}}");
        char name[32];
        snprintf(name, sizeof name, "%.*s", (int)(end - tag - 2), tag + 2);
        text = end + 2;
        if (name[0] == '#' && !holds(page, name + 1)) {
            char closing[sizeof name + 4];
            snprintf(closing, sizeof closing, "{{/%s}}", name + 1);
            text = strstr(text, closing);
        } else if (name[0] != '#' && name[0] != '/') {
            write_part(stream, page, name);
        }
    }
    fputs(text, stream);
}
