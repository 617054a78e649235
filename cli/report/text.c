#include "report/text.h"

#include "base/numbers.h"
#include <stdarg.h>

const struct policy_name policy_names[POLICY_COUNT] = {
    [POLICY_MOEKIT] = {"moekit", "moekit"},
    [POLICY_OPTIMAL] = {"optimal", "optimal"},
    [POLICY_LFU] = {"lfu", "LFU"},
    [POLICY_LRU] = {"lru", "LRU"},
};

const struct disk disks[DISK_COUNT] = {{"SATA", 0.5}, {"PCIe 3", 3.5}, {"PCIe 4", 7}};

double tokens_per_second(const struct outcome *outcome, const struct disk *disk) {
    return outcome->bytes_per_token > 0 ? disk->gb_per_second * 1e9 / outcome->bytes_per_token
                                        : INFINITY;
}

MK_PRINTF(1) static struct short_text text_of(const char *format, ...) {
    struct short_text result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.text, sizeof result.text, format, arguments);
    va_end(arguments);
    return result;
}

struct memory_unit memory_unit(int64_t bytes) {
    static const char *const names[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    int unit = 0;
    while (unit + 1 < MK_COUNT(names) && bytes >> 10 * (unit + 1)) unit++;
    return (struct memory_unit){names[unit], ldexp(1, 10 * unit)};
}

struct short_text memory_text(int64_t bytes) {
    if (bytes == MOEKIT_UNLIMITED) return text_of("no limit");
    struct memory_unit unit = memory_unit(bytes);
    double value = (double)bytes / unit.bytes;
    double scale = value < 10 ? 100 : value < 100 ? 10 : 1;
    return text_of("%.8g %s", ceil(value * scale) / scale, unit.name);
}

int64_t round_memory_up(int64_t bytes) {
    int64_t rounded = bytes;
    moekit_parse_memory(memory_text(bytes).text, &rounded, NULL);
    return mk_max(bytes, rounded);
}

struct short_text count_text(int64_t count) {
    struct short_text digits = text_of("%" PRId64, count);
    struct short_text result = {{0}};
    for (size_t i = 0, at = 0, length = strlen(digits.text); i < length; i++) {
        if (i && (length - i) % 3 == 0) result.text[at++] = ',';
        result.text[at++] = digits.text[i];
    }
    return result;
}

/* As in "2 layers". */
static struct short_text counted_text(int64_t count, const char *noun) {
    return text_of("%s %s%s", count_text(count).text, noun, count == 1 ? "" : "s");
}

struct short_text percent_text(double share) {
    return share == 1 ? text_of("100%%")
                      : text_of("%.1f%%", 100 * (share < 1 ? fmin(share, 0.999) : share));
}

struct short_text read_text(const struct outcome *outcome) {
    return outcome->bytes_per_token > 0
               ? bytes_text((int64_t)ceil(fmin(outcome->bytes_per_token, 1e18)))
               : text_of("none");
}

struct short_text rate_text(double rate) {
    if (rate >= 9.95) return count_text(llround(fmin(rate, 1e15)));
    return text_of(rate >= 0.995 ? "%.1f" : "%.2f", rate);
}

struct short_text speed_text(const struct outcome *outcome, const struct disk *disk) {
    double speed = tokens_per_second(outcome, disk);
    if (isinf(speed)) return text_of("any");
    return speed >= 1e4 ? text_of("10,000+") : rate_text(speed);
}

struct short_text purpose_text(const struct point *point) {
    return point->target_percent ? text_of("%d%% hits", point->target_percent)
                                 : text_of("--memory");
}

void write_overview(FILE *stream, const struct load *load) {
    fprintf(stream, "%s through %s, in %s.\nThey use %s (%s)",
            counted_text(load->tokens, "token").text, counted_text(load->layer_count, "layer").text,
            counted_text(load->calls, "call").text, counted_text(load->used, "expert").text,
            memory_text(load->used_bytes).text);
    if (load->used == load->declared) fputs(", which is all that there are.\n", stream);
    else
        fprintf(stream, " of %s (%s).\n", count_text(load->declared).text,
                memory_text(load->declared_bytes).text);
}

void write_caveats(FILE *stream, const struct analysis *analysis, const char *before,
                   const char *after) {
    const struct load *load = &analysis->load;
    if (!load_repeats(load)) {
        fprintf(stream,
                "%sNo expert is requested twice, so there is no hit rate to give.\n"
                "Record more calls.%s",
                before, after);
        return;
    }
    double first_share = (double)load->used / (double)load->requests;
    fprintf(stream,
            "%sAn expert's first request misses at any budget. Rates and reads leave those\n"
            "out: %s of %s (%s).%s",
            before, count_text(load->used).text, counted_text(load->requests, "request").text,
            percent_text(first_share).text, after);
    if (first_share > 0.1)
        fprintf(stream, "%sThis trace is short: a longer run may need more memory.%s", before,
                after);
    if (load->tokens_per_call >= 2)
        fprintf(stream,
                "%sA call has %.0f tokens on average, which share its reads. To plan for\n"
                "decoding, record calls of one token.%s",
                before, load->tokens_per_call, after);
    if (analysis->sample_stride > 1)
        fprintf(stream, "%sWithout --exact, these are estimates from one expert in %" PRId64 ".%s",
                before, analysis->sample_stride, after);
}

struct printable printable(const char *name) {
    moekit_error cleaned;
    mk_set_error(&cleaned, MOEKIT_OK, "%s", name);
    struct printable result;
    snprintf(result.text, sizeof result.text, "%s", cleaned.message);
    return result;
}
