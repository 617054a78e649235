/* For LD_PRELOAD: a program that asks how much memory is free reads the file $MEMINFO. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *redirect(const char *path) {
    const char *stand_in = getenv("MEMINFO");
    return stand_in && !strcmp(path, "/proc/meminfo") ? stand_in : path;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved */

/* moekit reads it this way. */
FILE *fopen(const char *path, const char *mode) {
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    return real(redirect(path), mode);
}

/* Mesa reads it this way, and reports the figure as its software GPU's free memory. */
int open64(const char *path, int flags, ...) {
    int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
    va_list rest;
    va_start(rest, flags);
    bool creates = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = creates ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return real(redirect(path), flags, mode);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
