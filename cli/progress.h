/* One line of progress, shown only on a terminal and only once work has taken a while. */
#ifndef MK_CLI_PROGRESS_H
#define MK_CLI_PROGRESS_H

#include <stdint.h>

void progress_show(const char *what, int64_t done, int64_t total);

/* The same as a bar, with the time that is left. */
void progress_bar(const char *what, double fraction, const char *amounts);

/* Call it before printing anything else. */
void progress_clear(void);

#endif
