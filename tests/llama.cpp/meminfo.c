/* For LD_PRELOAD: a program that asks how much memory is free reads the file $MEMINFO. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved */
FILE *fopen(const char *path, const char *mode) {
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    const char *stand_in = getenv("MEMINFO");
    return real(stand_in && !strcmp(path, "/proc/meminfo") ? stand_in : path, mode);
}
