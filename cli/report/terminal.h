/* A report on standard output. */
#ifndef MK_CLI_REPORT_TERMINAL_H
#define MK_CLI_REPORT_TERMINAL_H

#include "report/analysis.h"

void print_report(const struct analysis *analysis, const char *trace, const char *page);
void print_json_report(const struct analysis *analysis, const char *trace, const char *page);

#endif
