/* A report as one HTML page that needs no other file.
 *
 * Its drawings place text by percentages and stretch only their shapes, so that labels keep their
 * size on a screen of any width. */
#ifndef MK_CLI_REPORT_PAGE_H
#define MK_CLI_REPORT_PAGE_H

#include "report/analysis.h"

void write_page(FILE *stream, const struct analysis *analysis, const char *trace);

/* Its parts. */
void write_chart(FILE *stream, const struct analysis *analysis);
void write_heat_map(FILE *stream, const struct load *load);
extern const char page_style[], heat_map_script[];

#endif
