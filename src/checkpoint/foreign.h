#ifndef MK_CHECKPOINT_FOREIGN_H
#define MK_CHECKPOINT_FOREIGN_H

#include "os/file.h"

/* For a file that is not what it should be (`expected`, such as "a GGUF file"): writes a message
 * that says what it is instead, where its first bytes tell. */
void mk_explain_foreign(const struct mk_file *file, const char *expected, moekit_error *error);

#define mk_fail_foreign(file, expected, error)                                                     \
    (mk_explain_foreign(file, expected, error), MOEKIT_ERR_FORMAT)

#endif
