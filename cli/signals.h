#ifndef MK_CLI_SIGNALS_H
#define MK_CLI_SIGNALS_H

#include "os/atomic_file.h"

/* From now on, a signal that ends the program first removes these drafts, which must be static. A
 * limit on file size becomes an error like any other. */
void discard_on_signals(const struct mk_atomic_file *atomic_files, int count);

#endif
