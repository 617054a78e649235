/* The rows of the page's tables. */
#include "report/page.h"
#include "report/text.h"

void write_disk_heads(FILE *stream, const struct page *page) {
    (void)page;
    for (int d = 0; d < DISK_COUNT; d++)
        fprintf(stream, "<th>%s<small>%g GB/s</small></th>", disks[d].kind, disks[d].gb_per_second);
}

void write_policy_heads(FILE *stream, const struct page *page) {
    (void)page;
    for (int policy = 0; policy < POLICY_COUNT; policy++)
        fprintf(stream, "<th>%s</th>", policy_names[policy].label);
}

static void write_disk_cells(FILE *stream, const struct point *point) {
    const struct outcome *outcome = &point->outcomes[POLICY_MOEKIT];
    fprintf(stream, "<td>%s</td>", read_text(outcome).text);
    for (int d = 0; d < DISK_COUNT; d++)
        fprintf(stream, "<td>%s</td>", speed_text(outcome, &disks[d]).text);
    fputs("</tr>\n", stream);
}

void write_advice_rows(FILE *stream, const struct page *page) {
    const struct analysis *analysis = page->analysis;
    for (int i = analysis->curve_count; i < analysis->point_count; i++) {
        const struct point *point = &analysis->points[i];
        bool asked = point == analysis->asked;
        fprintf(stream, "<tr%s><td>%s</td><th>%s%s</th>", asked ? " class='asked'" : "",
                percent_text(point->outcomes[POLICY_MOEKIT].hit_rate).text,
                memory_text(point->budget).text, asked ? "<small>your budget</small>" : "");
        write_disk_cells(stream, point);
    }
}

void write_curve_rows(FILE *stream, const struct page *page) {
    const struct analysis *analysis = page->analysis;
    for (int i = 0; i < analysis->curve_count; i++) {
        const struct point *point = &analysis->points[i];
        fprintf(stream, "<tr><th>%s</th>", memory_text(point->budget).text);
        for (int policy = 0; policy < POLICY_COUNT; policy++)
            fprintf(stream, "<td>%s</td>", percent_text(point->outcomes[policy].hit_rate).text);
        write_disk_cells(stream, point);
    }
}

void write_layer_rows(FILE *stream, const struct page *page) {
    const struct load *load = &page->analysis->load;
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
}
