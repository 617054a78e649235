/* A report as one HTML page that needs no other file. Its text, style and script are the files in
 * assets/, which the build embeds; C writes only what depends on the trace.
 *
 * Its drawings place text by percentages and stretch only their shapes, so that labels keep their
 * size on a screen of any width. */
#ifndef MK_CLI_REPORT_PAGE_H
#define MK_CLI_REPORT_PAGE_H

#include "report/analysis.h"

struct page {
    const struct analysis *analysis;
    const char *trace; /* its path */
};

void write_page(FILE *stream, const struct page *page);

/* Each writes the part of assets/report.html that it is named for. */
typedef void page_part(FILE *stream, const struct page *page);
page_part write_disk_heads, write_policy_heads, write_advice_rows, write_curve_rows,
    write_layer_rows;
page_part write_legend, write_chart;
page_part write_map_by_id, write_map_by_load, write_picks, write_scale;

#endif
