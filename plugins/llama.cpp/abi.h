/* ggml's loader compares one number, which stays the same while structs and enums change. */
#ifndef ABI_H
#define ABI_H

#include <stdbool.h>

/* Whether the running ggml fits the headers that this was built with. If not, says why. */
bool abi_matches(void);

#endif
