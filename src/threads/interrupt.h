#ifndef MK_THREADS_INTERRUPT_H
#define MK_THREADS_INTERRUPT_H

#include "base/error.h"

/* Fails if the check from moekit_set_interrupt_check() asks the call to stop. A loop that can run
 * for seconds calls this between its chunks. It may run the host's code, so hold no lock. */
moekit_status mk_check_interrupt(moekit_error *error);

#endif
