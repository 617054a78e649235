#include "packed_file.h"

#include "log.h"
#include "settings.h"
#include "system.h"

static const char *named; /* as `packed` in moekit_options */

bool read_packed_setting(void) {
    named = system_variable("MOEKIT_PACKED");
    if (named && !*named) named = NULL;
    if (named && strcmp(named, "none") == 0) named = "";
    moekit_options options = settings.options;
    options.packed = named;
    moekit_packed_info found = moekit_default_packed_info();
    moekit_error error;
    if (moekit_find_packed(NULL, &options, &found, &error) != MOEKIT_OK) {
        log_line("not loaded: MOEKIT_PACKED: %s", error.message);
        return false;
    }
    if (found.path[0]) settings.options.quantize = found.quantize;
    return true;
}

moekit_status choose_packed_file(const struct block *block, moekit_options *options,
                                 moekit_error *error) {
    const struct weights *stack = block->stacks[MOEKIT_DOWN];
    moekit_packed_info *found = &stack->model->packed;
    if (!found->size) {
        moekit_options asked = *options;
        asked.packed = named;
        TRY(moekit_find_packed(stack->origin.path, &asked, found, error));
        if (found->path[0])
            log_line("experts come from %s%s", found->path,
                     found->calibrated ? ", which is calibrated" : "");
    }
    if (found->path[0]) options->packed = found->path;
    return MOEKIT_OK;
}
