#include "settings.h"

#include "log.h"
#include "packed_file.h"
#include "system.h"
#include <stdio.h>
#include <stdlib.h>

enum { MAX_ISAS = 16 };

struct settings settings;

/* NULL if it is unset or empty. */
static const char *text_of(const char *variable) {
    const char *value = system_variable(variable);
    return value && *value ? value : NULL;
}

/* The index of the variable's value among `names`, which end in NULL; -1 for any other value. */
static int choose(const char *variable, const char *const *names, int unset) {
    const char *value = text_of(variable);
    if (!value) return unset;
    char list[256] = "";
    for (int i = 0; names[i]; i++) {
        if (strcmp(value, names[i]) == 0) return i;
        size_t used = strlen(list);
        snprintf(list + used, sizeof list - used, "%s%s", i ? ", " : "", names[i]);
    }
    log_line("not loaded: %s is '%s', but must be one of: %s", variable, value, list);
    return -1;
}

/* Leaves `number` as it is if the variable is unset. */
static bool read_number(const char *variable, double least, double most, const char *wanted,
                        double *number) {
    const char *value = text_of(variable);
    if (!value) return true;
    char *end;
    *number = strtod(value, &end);
    if (end != value && !*end && *number >= least && *number <= most) return true;
    log_line("not loaded: %s is '%s', but must be %s", variable, value, wanted);
    return false;
}

static bool read_count(const char *variable, int64_t *count) {
    const char *value = text_of(variable);
    if (!value) return true;
    char *end;
    *count = strtoll(value, &end, 10);
    if (end != value && !*end && *count >= 0) return true;
    log_line("not loaded: %s is '%s', but must be a whole number, 0 or more", variable, value);
    return false;
}

static bool read_offload(void) {
    const char *value = text_of("MOEKIT_OFFLOAD");
    bool never = value && strcmp(value, "never") == 0;
    settings.offload = never ? OFFLOAD_NEVER : OFFLOAD_AUTO;
    return never || (value && strcmp(value, "auto") == 0) ||
           read_number("MOEKIT_OFFLOAD", 0, INT32_MAX,
                       "auto, never, or a number of tokens for each expert", &settings.offload);
}

static bool read_rule(void) {
    moekit_resident_rule *rule = &settings.rule;
    *rule = moekit_default_resident_rule();
    double bonus = 0, skip_below = 0;
    bool valid = read_number("MOEKIT_RESIDENT_BONUS", 0, INT32_MAX, "0 or more", &bonus) &&
                 read_number("MOEKIT_SKIP_BELOW", 0, 1, "a fraction from 0 to 1", &skip_below) &&
                 read_count("MOEKIT_PROTECT", &rule->protect) &&
                 read_count("MOEKIT_EXACT_TAIL", &rule->exact_tail);
    rule->bonus = (float)bonus;
    rule->skip_below = (float)skip_below;
    return valid;
}

/* A trial cache finds a bad file now, before a long load. */
static bool read_cache(void) {
    const char *memory = text_of("MOEKIT_MEMORY");
    moekit_cache_options *cache = &settings.cache;
    *cache = moekit_default_cache_options();
    cache->profile = text_of("MOEKIT_PROFILE");
    cache->trace = text_of("MOEKIT_TRACE");
    settings.wants_cache = memory || cache->profile || cache->trace;
    moekit_error error;
    if (memory && moekit_parse_memory(memory, &cache->memory, &error) != MOEKIT_OK) {
        log_line("not loaded: MOEKIT_MEMORY: %s", error.message);
        return false;
    }
    moekit_cache *trial = NULL;
    bool usable = !settings.wants_cache || moekit_cache_create(cache, &trial, &error) == MOEKIT_OK;
    if (!usable) log_line("not loaded: %s", error.message);
    moekit_cache_free(trial);
    return usable;
}

bool settings_read(void) {
    /* In the order of their enums. */
    static const char *const precisions[] = {"fast", "f32", "bf16", "reference", "fine", NULL};
    static const char *const quantizes[] = {"none", "int8", "int4", NULL};
    static const char *const forms[] = {"auto", "indices", "expanded", NULL};
    static const char *const switches[] = {"0", "1", NULL};
    static const char *const denses[] = {"0", "1", "auto", NULL};
    const char *isas[MAX_ISAS + 1] = {0};
    int isa_count = 0;
    for (; isa_count < MAX_ISAS && moekit_isa_name(isa_count); isa_count++)
        isas[isa_count] = moekit_isa_name(isa_count);

    int precision = choose("MOEKIT_PRECISION", precisions, MOEKIT_PRECISION_FAST);
    int quantize = choose("MOEKIT_QUANTIZE", quantizes, MOEKIT_QUANTIZE_NONE);
    int codebooks = choose("MOEKIT_CODEBOOKS", forms, MOEKIT_CODEBOOKS_AUTO);
    int isa = choose("MOEKIT_ISA", isas, isa_count - 1);
    int dense = choose("MOEKIT_DENSE", denses, DENSE_AUTO);
    int gpu = choose("MOEKIT_GPU", switches, true);
    int stats = choose("MOEKIT_STATS", switches, false);
    if (precision < 0 || quantize < 0 || codebooks < 0 || isa < 0 || dense < 0 || gpu < 0 ||
        stats < 0)
        return false;

    settings = (struct settings){moekit_default_options(),
                                 precisions[precision],
                                 quantizes[quantize],
                                 dense,
                                 .stats = stats,
                                 .gpu = gpu,
                                 .counters = text_of("MOEKIT_COUNTERS"),
                                 .save_seconds = 10};
    settings.options.precision = precision;
    settings.options.quantize = quantize;
    settings.options.codebooks = codebooks;
    settings.options.isa = isas[isa];
    bool valid = read_offload() && read_rule() && read_cache() && read_packed_setting() &&
                 read_number("MOEKIT_SAVE_EVERY", 0.01, 86400, "from 0.01 to 86400 seconds",
                             &settings.save_seconds);
    settings.stands_aside = isa_count == 1 && !text_of("MOEKIT_ISA") && !settings.wants_cache;
    return valid;
}
