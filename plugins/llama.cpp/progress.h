/* What a long run leaves on disk as it goes: its counters, and the cache's profile and trace. */
#ifndef PROGRESS_H
#define PROGRESS_H

#include <stdbool.h>

/* Starts the thread that writes them, if the user wants any. On a failure, says why. */
bool progress_start(void);

/* At exit: ends that thread, and writes everything once more. */
void progress_finish(void);

#endif
