#include "hub.h"

#include "checkpoint/paths.h"
#include "os/process.h"
#include "sibling.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool is_model_id(const char *model) {
    static const char WORD[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    char owner[128];
    size_t length = strspn(model, WORD);
    if (length == 0 || length >= sizeof owner || model[length] != '/') return false;
    snprintf(owner, sizeof owner, "%.*s", (int)length, model);
    const char *name = model + length + 1, *rest = name + strspn(name, WORD);
    if (rest == name || mk_path_exists(owner)) return false;
    if (*rest) return *rest == '/' && mk_has_suffix(rest, ".gguf");
    return !mk_has_suffix(name, ".gguf") && !mk_has_suffix(name, ".safetensors") &&
           !mk_has_suffix(name, ".json");
}

void hand_over_to_hub(const char *model, int argc, char **argv) {
    char helper[MK_PATH_MAX], program[MK_PATH_MAX], position[16];
    if (!sibling_path("moekit-hub", helper) || !mk_program_path(program)) return;
    int before = 0;
    while (argv[before] != model) before++;
    snprintf(position, sizeof position, "%d", before + 1);

    char *first[] = {helper, position, program};
    enum { FIRST = sizeof first / sizeof *first };
    char **all = calloc(FIRST + (size_t)argc + 1, sizeof *all);
    if (!all) return;
    memcpy(all, first, sizeof first);
    memcpy(all + FIRST, argv, (size_t)argc * sizeof *all);
    mk_replace_program(helper, all);
    free(all);
}
