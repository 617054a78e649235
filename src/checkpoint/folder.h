/* Which files of a folder make up a safetensors checkpoint. */
#ifndef MK_CHECKPOINT_FOLDER_H
#define MK_CHECKPOINT_FOLDER_H

#include "checkpoint/checkpoint.h"

/* `folder` ends in a slash. `chosen` is the file in it that the user named, or "". */
moekit_status mk_folder_open(struct mk_checkpoint *checkpoint, const char *folder,
                             const char *chosen, moekit_error *error);

#endif
