#include "checkpoint/paths.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum { DIGITS = 5, NUMBERING_BYTES = sizeof "-00001-of-00002" - 1 };

moekit_status mk_path_format(struct mk_path *path, moekit_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path->text, sizeof path->text, format, arguments);
    va_end(arguments);
    if (length >= 0 && length < MK_PATH_MAX) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_IO, "%.200s...: the path is too long", path->text);
}

bool mk_folder_holds(const char *folder, const char *name) {
    struct mk_path path;
    return mk_path_format(&path, NULL, "%s/%s", folder, name) == MOEKIT_OK &&
           mk_path_exists(path.text);
}

bool mk_has_suffix(const char *name, const char *suffix) {
    size_t length = strlen(name);
    return length >= strlen(suffix) && strcasecmp(name + length - strlen(suffix), suffix) == 0;
}

bool mk_shard_name_parse(const char *name, struct mk_shard_name *shard) {
    const char *extension = strrchr(name, '.');
    if (!extension || extension - name < NUMBERING_BYTES) return false;
    const char *numbering = extension - NUMBERING_BYTES;
    int length = 0; /* reaches the extension only if both numbers have five digits */
    (void)sscanf(numbering, "-%*5[0-9]-of-%*5[0-9]%n", &length);
    if (length != NUMBERING_BYTES || mk_base_name(extension) != extension) return false;
    *shard = (struct mk_shard_name){.name = name,
                                    .stem_bytes = (int)(numbering - name),
                                    .number = (int)strtol(numbering + 1, NULL, 10),
                                    .count = (int)strtol(extension - DIGITS, NULL, 10)};
    return true;
}

moekit_status mk_shard_sibling(const struct mk_shard_name *shard, int number, struct mk_path *path,
                               moekit_error *error) {
    return mk_path_format(path, error, "%.*s-%05d%s", shard->stem_bytes, shard->name, number,
                          shard->name + shard->stem_bytes + 1 + DIGITS);
}
