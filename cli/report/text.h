/* What the summary and the page both say, and how they write numbers. */
#ifndef MK_CLI_REPORT_TEXT_H
#define MK_CLI_REPORT_TEXT_H

#include "report/analysis.h"
#include "summary.h"

extern const struct policy_name { const char *key, *label; } policy_names[POLICY_COUNT];

enum { DISK_COUNT = 3 };

extern const struct disk {
    const char *kind;
    double gb_per_second;
} disks[DISK_COUNT];

/* If only reading took time. Infinite if nothing is read. */
double tokens_per_second(const struct outcome *outcome, const struct disk *disk);

struct memory_unit {
    const char *name;
    double bytes;
};

/* The largest that is no more than `bytes`. */
struct memory_unit memory_unit(int64_t bytes);

/* Such as "1.25 GiB", in the units of --memory. It rounds up, so that the figure is enough. */
struct short_text memory_text(int64_t bytes);

/* The size that memory_text() gives, as --memory reads it. */
int64_t round_memory_up(int64_t bytes);

struct short_text count_text(int64_t count);  /* "12,345" */
struct short_text percent_text(double share); /* only 1 is "100%" */
struct short_text rate_text(double rate);     /* to two digits at least */
struct short_text read_text(const struct outcome *outcome);
struct short_text speed_text(const struct outcome *outcome, const struct disk *disk);

/* Why a budget is listed: "90% hits" or "--memory". */
struct short_text purpose_text(const struct point *point);

/* Two lines on the size of the trace and of its experts. */
void write_overview(FILE *stream, const struct load *load);

/* Sentences on how far to trust the figures, with no markup of their own. */
void write_caveats(FILE *stream, const struct analysis *analysis, const char *before,
                   const char *after);

/* A file's name with '?' for control characters and broken UTF-8. */
struct printable {
    char text[sizeof(moekit_error)];
};
struct printable printable(const char *name);

#endif
