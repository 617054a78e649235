#ifndef MK_CHECKPOINT_FOREIGN_H
#define MK_CHECKPOINT_FOREIGN_H

#include "os/file.h"

/* What follows the length of the header in a packed file, which store/packed_file.h describes. */
#define MK_PACKED_FORMAT "moekit-packed"
#define MK_PACKED_START "{\"__metadata__\":{\"format\":\"" MK_PACKED_FORMAT "\""

/* Writes a message for a file that is not what `expected` says, such as "a GGUF file". The message
 * says what the file is instead, if its first bytes tell. */
void mk_explain_foreign(const struct mk_file *file, const char *expected, moekit_error *error);

#define mk_fail_foreign(file, expected, error)                                                     \
    (mk_explain_foreign(file, expected, error), MOEKIT_ERR_FORMAT)

#endif
