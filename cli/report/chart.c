/* Hit rate against budget, a line for each policy. Coordinates are percentages of the plot. */
#include "report/page.h"
#include "report/text.h"
#include <math.h>

static double x_of(const struct analysis *analysis, int64_t budget) {
    return 100 * (double)budget / (double)analysis->points[analysis->curve_count - 1].budget;
}

static double y_of(const struct point *point, int policy) {
    return 100 - 100 * point->outcomes[policy].hit_rate;
}

void write_legend(FILE *stream, const struct page *page) {
    (void)page;
    for (int policy = 0; policy < POLICY_COUNT; policy++)
        fprintf(stream,
                "<li><svg width='28' height='10' aria-hidden='true'>"
                "<path class='line %s' d='M0 5h28'/></svg>%s</li>",
                policy_names[policy].key, policy_names[policy].label);
}

static void write_axes(FILE *stream, const struct analysis *analysis) {
    for (int y = 0; y <= 100; y += 20)
        fprintf(stream,
                "<line class='grid' x2='100%%' y1='%d%%' y2='%d%%'/>"
                "<text class='y' x='-8' y='%d%%'>%d%%</text>\n",
                y, y, y, 100 - y);
    struct memory_unit unit = memory_unit(analysis->points[analysis->curve_count - 1].budget);
    for (int64_t tick = 0; x_of(analysis, 2 * tick * analysis->curve_step) <= 100; tick++) {
        int64_t budget = 2 * tick * analysis->curve_step;
        double x = x_of(analysis, budget);
        fprintf(stream,
                "<line class='grid' x1='%.2f%%' x2='%.2f%%' y2='100%%'/>"
                "<text class='x%s' x='%.2f%%' y='100%%' dy='18'>%g</text>\n",
                x, x, tick % 2 ? " minor" : "", x, (double)budget / unit.bytes);
    }
    fprintf(stream,
            "<text class='x title' x='50%%' y='100%%' dy='38'>Memory for experts, %s</text>\n"
            "<text class='title' x='-40' y='-14'>Hit rate</text>\n",
            unit.name);
}

/* moekit's comes last, to lie on top. */
static void write_lines(FILE *stream, const struct analysis *analysis) {
    fputs("<svg viewBox='0 0 100 100' preserveAspectRatio='none'>\n", stream);
    for (int policy = POLICY_COUNT - 1; policy >= 0; policy--) {
        fprintf(stream, "<polyline class='line %s' points='", policy_names[policy].key);
        for (int i = 0; i < analysis->curve_count; i++)
            fprintf(stream, "%s%.2f,%.2f", i ? " " : "", x_of(analysis, analysis->points[i].budget),
                    y_of(&analysis->points[i], policy));
        fputs("'/>\n", stream);
    }
    fputs("</svg>\n", stream);
}

static void write_asked(FILE *stream, const struct analysis *analysis) {
    double x = x_of(analysis, analysis->asked->budget);
    if (x > 100) return;
    double y = y_of(analysis->asked, POLICY_MOEKIT);
    fprintf(stream,
            "<line class='marker' x1='%.2f%%' x2='%.2f%%' y2='100%%'/>"
            "<circle class='moekit' cx='%.2f%%' cy='%.2f%%' r='5'/>"
            "<text class='title' x='%.2f%%' y='-14' text-anchor='%s'>%s: %s</text>\n",
            x, x, x, y, fmax(x, 8),
            x < 25   ? "start"
            : x > 80 ? "end"
                     : "middle",
            memory_text(analysis->asked->budget).text,
            percent_text(analysis->asked->outcomes[POLICY_MOEKIT].hit_rate).text);
}

/* A strip around each budget, which shows its values under the pointer. */
static void write_tooltips(FILE *stream, const struct analysis *analysis) {
    double left = 0;
    for (int i = 0; i < analysis->curve_count; i++) {
        const struct point *point = &analysis->points[i];
        double x = x_of(analysis, point->budget);
        double right =
            i + 1 < analysis->curve_count ? (x + x_of(analysis, point[1].budget)) / 2 : 100;
        fprintf(stream,
                "<g class='reading'><rect x='%.2f%%' width='%.2f%%' height='100%%'/><g>"
                "<line class='marker' x1='%.2f%%' x2='%.2f%%' y2='100%%'/>",
                left, right - left, x, x);
        for (int policy = POLICY_COUNT - 1; policy >= 0; policy--)
            fprintf(stream, "<circle class='%s' cx='%.2f%%' cy='%.2f%%' r='4'/>",
                    policy_names[policy].key, x, y_of(point, policy));
        fprintf(stream,
                "<svg x='%.2f%%' y='%d%%'><g transform='translate(%d)'>"
                "<rect class='card' width='124' height='100' rx='4'/>"
                "<text class='title' x='10' y='20'>%s</text>",
                x, y_of(point, POLICY_MOEKIT) < 50 ? 55 : 3, x < 50 ? 10 : -134,
                memory_text(point->budget).text);
        for (int policy = 0, y = 38; policy < POLICY_COUNT; policy++, y += 17)
            fprintf(stream,
                    "<text x='10' y='%d'>%s</text>"
                    "<text class='title' x='114' y='%d' text-anchor='end'>%s</text>",
                    y, policy_names[policy].label, y,
                    percent_text(point->outcomes[policy].hit_rate).text);
        fputs("</g></svg></g></g>\n", stream);
        left = right;
    }
}

void write_chart(FILE *stream, const struct page *page) {
    const struct analysis *analysis = page->analysis;
    write_axes(stream, analysis);
    write_lines(stream, analysis);
    if (analysis->asked) write_asked(stream, analysis);
    write_tooltips(stream, analysis);
}
