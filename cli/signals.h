#ifndef MK_CLI_SIGNALS_H
#define MK_CLI_SIGNALS_H

#include "os/atomic_file.h"

/* From now on, a signal that ends the program first removes the unfinished copies of these files,
 * which must be static. A limit on file size becomes an error like any other. */
void discard_on_signals(const struct mk_atomic_file *atomic_files, int count);

/* From now on, the first Ctrl-C, SIGTERM or SIGHUP is only noted. deferred_signal() then gives its
 * number, for the program to raise once it has saved its work; before that it gives 0. */
void defer_stop_signals(void);
int deferred_signal(void);

#endif
