/* Hugging Face model ids, which the Python package downloads for the command. */
#ifndef MK_CLI_HUB_H
#define MK_CLI_HUB_H

#include <stdbool.h>

/* Whether it has the form owner/name or owner/name/FILE.gguf, and `owner` is nothing on disk. */
bool is_model_id(const char *model);

/* Becomes moekit-hub, which downloads `model` and starts this program again with its path. `model`
 * is one of `argv`, which lacks the program's name. Returns if moekit-hub is not installed. */
void hand_over_to_hub(const char *model, int argc, char **argv);

#endif
