/* The version of these headers. moekit_version() gives that of the library that is running. */
#ifndef MOEKIT_VERSION_H
#define MOEKIT_VERSION_H

#define MOEKIT_VERSION_MAJOR 0
#define MOEKIT_VERSION_MINOR 1
#define MOEKIT_VERSION_PATCH 0
#define MOEKIT_VERSION_STRING "0.1.0"

/* For the preprocessor: #if MOEKIT_VERSION >= MOEKIT_MAKE_VERSION(0, 2, 0) */
#define MOEKIT_MAKE_VERSION(major, minor, patch) (1000000 * (major) + 1000 * (minor) + (patch))
#define MOEKIT_VERSION                                                                             \
    MOEKIT_MAKE_VERSION(MOEKIT_VERSION_MAJOR, MOEKIT_VERSION_MINOR, MOEKIT_VERSION_PATCH)

#endif
