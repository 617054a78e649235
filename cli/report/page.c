#include "report/page.h"

#include "report/words.h"

static void write_escaped(FILE *stream, const char *text) {
    for (; *text; text++)
        if (strchr("&<>\"'", *text)) fprintf(stream, "&#%d;", *text);
        else fputc(*text, stream);
}

/* A page gets passed on, so it names the trace without its folders. */
static void write_heading(FILE *stream, const struct load *load, const char *trace) {
    const char *slash = strrchr(trace, '/');
    struct printable name = printable(slash ? slash + 1 : trace);
    fputs("<!doctype html>\n<html lang='en'>\n<head>\n<meta charset='utf-8'>\n"
          "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
          "<link rel='icon' href='data:,'>\n<title>",
          stream);
    write_escaped(stream, name.text);
    fprintf(stream,
            " · moekit report</title>\n<style>%s</style>\n</head>\n<body>\n"
            "<header>\n<p class='note'>moekit report</p>\n<h1>",
            page_style);
    write_escaped(stream, name.text);
    fputs("</h1>\n<p>", stream);
    write_overview(stream, load);
    fputs("</p>\n</header>\n", stream);
}

static void write_reading_cells(FILE *stream, const struct point *point) {
    const struct outcome *outcome = &point->outcomes[POLICY_MOEKIT];
    fprintf(stream, "<td>%s</td>", read_text(outcome).text);
    for (int d = 0; d < DISK_COUNT; d++)
        fprintf(stream, "<td>%s</td>", speed_text(outcome, &disks[d]).text);
    fputs("</tr>\n", stream);
}

/* Ends a head of two rows. `second_row` has the cells that come before the disks'. */
static void write_reading_head(FILE *stream, const char *second_row) {
    fprintf(stream,
            "<th rowspan='2'>Read a token</th><th colspan='%d'>Tokens a second, at most</th></tr>\n"
            "<tr>%s",
            DISK_COUNT, second_row);
    for (int d = 0; d < DISK_COUNT; d++)
        fprintf(stream, "<th>%s<small>%g GB/s</small></th>", disks[d].kind, disks[d].gb_per_second);
    fputs("</tr></thead>\n<tbody>\n", stream);
}

static void write_advice(FILE *stream, const struct analysis *analysis) {
    fputs("<div class='scroll'><table>\n<thead><tr><th rowspan='2'>Hit rate</th>"
          "<th rowspan='2'>Memory</th>",
          stream);
    write_reading_head(stream, "");
    for (int i = analysis->curve_count; i < analysis->point_count; i++) {
        const struct point *point = &analysis->points[i];
        bool asked = point == analysis->asked;
        fprintf(stream, "<tr%s><td>%s</td><th>%s%s</th>", asked ? " class='asked'" : "",
                percent_text(point->outcomes[POLICY_MOEKIT].hit_rate).text,
                memory_text(point->budget).text, asked ? "<small>your budget</small>" : "");
        write_reading_cells(stream, point);
    }
    fputs("</tbody></table></div>\n<p class='note'>The least <code>--memory</code> that reaches",
          stream);
    for (int i = 0; i < TARGET_COUNT; i++)
        fprintf(stream, "%s %d%%",
                i + 1 == TARGET_COUNT ? " and"
                : i                   ? ","
                                      : "",
                analysis->targets[i].target_percent);
    fputs(" hits. It holds the experts alone: add the rest of the model and its context. The "
          "speeds are what the disk allows, and computing may allow less.</p>\n",
          stream);
}

static void write_curve_table(FILE *stream, const struct analysis *analysis) {
    char labels[POLICY_COUNT * 32];
    for (int policy = 0, length = 0; policy < POLICY_COUNT; policy++)
        length += snprintf(labels + length, sizeof labels - length, "<th>%s</th>",
                           policy_names[policy].label);
    fprintf(stream,
            "<details><summary>Every budget in a table</summary>\n<div class='scroll'><table>\n"
            "<thead><tr><th rowspan='2'>Memory</th><th colspan='%d'>Hit rate</th>",
            POLICY_COUNT);
    write_reading_head(stream, labels);
    for (int i = 0; i < analysis->curve_count; i++) {
        const struct point *point = &analysis->points[i];
        fprintf(stream, "<tr><th>%s</th>", memory_text(point->budget).text);
        for (int policy = 0; policy < POLICY_COUNT; policy++)
            fprintf(stream, "<td>%s</td>", percent_text(point->outcomes[policy].hit_rate).text);
        write_reading_cells(stream, point);
    }
    fputs("</tbody></table></div></details>\n", stream);
}

static void write_layer_table(FILE *stream, const struct load *load) {
    fputs("<details><summary>Every layer in a table</summary>\n<div class='scroll'><table>\n"
          "<thead><tr><th>Layer</th><th>Tokens</th><th>Experts used</th><th>Busiest expert</th>"
          "<th>Its share of tokens</th><th>Top quarter’s share of picks</th></tr></thead>\n"
          "<tbody>\n",
          stream);
    for (const struct layer_load *layer = load->layers; layer < load->layers + load->layer_count;
         layer++) {
        fprintf(stream, "<tr><th>%" PRId64 "</th><td>%s</td><td>%" PRId64 " of %" PRId64 "</td>",
                layer->shape.index, count_text(layer->tokens).text, layer->used,
                layer->shape.experts);
        if (layer->picks)
            fprintf(stream, "<td>%" PRId64 "</td><td>%s</td><td>%s</td></tr>\n", layer->busiest,
                    percent_text((double)layer->sorted_picks[0] / (double)layer->tokens).text,
                    percent_text(layer->top_quarter_share).text);
        else fputs("<td>–</td><td>–</td><td>–</td></tr>\n", stream);
    }
    fputs("</tbody></table></div></details>\n", stream);
}

void write_page(FILE *stream, const struct analysis *analysis, const char *trace) {
    write_heading(stream, &analysis->load, trace);
    fputs("<main>\n<section>\n<h2>How much memory</h2>\n", stream);
    if (analysis->point_count) write_advice(stream, analysis);
    write_caveats(stream, analysis, "<p class='note'>", "</p>\n");
    if (analysis->point_count) {
        fputs("</section>\n<section>\n<h2>Hit rate against budget</h2>\n", stream);
        write_chart(stream, analysis);
        fputs("<p class='note'>The optimal policy (Belady’s) knows every later request, so it "
              "shows the most that a budget could give. LFU evicts the least picked expert, and "
              "LRU the one unused for longest.</p>\n",
              stream);
        write_curve_table(stream, analysis);
    }
    fputs("</section>\n<section>\n<h2>Expert load by layer</h2>\n", stream);
    write_heat_map(stream, &analysis->load);
    write_layer_table(stream, &analysis->load);
    fputs("</section>\n</main>\n</body>\n</html>\n", stream);
}
