/* Errors, options and the workspace: what every other part of moekit shares.
 *
 * Structs that begin with `size` may grow in later releases. Start from their moekit_default_*()
 * call, which fills in the size that your program was compiled with. A field called `padding` is
 * never used: it makes sure that a new field changes the size. */
#ifndef MOEKIT_BASE_H
#define MOEKIT_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MOEKIT_API __attribute__((visibility("default")))

/* Declares a field that also answers to an earlier name. The two names share their bytes through an
 * anonymous union. Compilers would ask for braces around it in a positional initializer, so that
 * warning is turned off. Define MOEKIT_NO_EARLIER_FIELD_NAMES to get plain fields and keep it. */
#ifdef MOEKIT_NO_EARLIER_FIELD_NAMES
#define MOEKIT_RENAMED(type, name, earlier_name) __typeof__(type) name
#else
#pragma GCC diagnostic ignored "-Wmissing-braces"
#define MOEKIT_RENAMED(type, name, earlier_name)                                                   \
    __extension__ union { __typeof__(type) name, earlier_name; }
#endif

/* The body of a moekit_default_*() call: zero is the default of every field. */
#define MOEKIT_RETURN_DEFAULTS(type)                                                               \
    type defaults;                                                                                 \
    memset(&defaults, 0, sizeof defaults);                                                         \
    defaults.size = sizeof defaults;                                                               \
    return defaults

typedef enum moekit_status {
    MOEKIT_OK = 0,
    MOEKIT_ERR_ARGUMENT = 1,    /* the call itself is wrong */
    MOEKIT_ERR_IO = 2,          /* the system could not open, read or write a file */
    MOEKIT_ERR_FORMAT = 3,      /* a file is damaged or contradicts itself */
    MOEKIT_ERR_UNSUPPORTED = 4, /* a model, format or option that moekit does not know */
    MOEKIT_ERR_LIMIT = 5,       /* input past a stated limit */
    MOEKIT_ERR_MEMORY = 6,      /* the host's or a device's */
    MOEKIT_ERR_DEVICE = 7,      /* a device is missing, or its driver failed */
} moekit_status;

/* Written only when a call fails, and always optional. The message is one line of printable UTF-8.
 */
typedef struct moekit_error {
    moekit_status status;
    char message[1020];
} moekit_error;

#define MOEKIT_MAX_DIMENSION 1048576 /* rows or columns of one matrix */
#define MOEKIT_MAX_EXPERTS 65536
#define MOEKIT_MAX_TOP_K 1024 /* experts a token */
#define MOEKIT_MAX_THREADS 1024

#define MOEKIT_MAX_SLOTS MOEKIT_MAX_TOP_K /* its earlier name */

typedef enum moekit_precision {
    MOEKIT_PRECISION_FAST = 0,      /* int8 activations, in blocks, against integer weights */
    MOEKIT_PRECISION_F32 = 1,       /* f32 activations on vector kernels */
    MOEKIT_PRECISION_BF16 = 2,      /* f32 sums with DeepSeek's bf16 rounding points */
    MOEKIT_PRECISION_REFERENCE = 3, /* scalar loops in double: slow, and the definition */
} moekit_precision;

typedef enum moekit_quantize {
    MOEKIT_QUANTIZE_NONE = 0,
    MOEKIT_QUANTIZE_INT8 = 1,
    MOEKIT_QUANTIZE_INT4 = 2,
} moekit_quantize;

typedef struct moekit_cache moekit_cache;   /* see cache.h */
typedef struct moekit_device moekit_device; /* see device.h */

typedef struct moekit_options {
    size_t size;
    moekit_precision precision;
    moekit_quantize quantize; /* for experts' floats and wider integers, as they load */
    int64_t threads;          /* at most; 0: one for each CPU that the process may use */
    const char *isa;          /* a name from moekit_isa_name(), or NULL for the fastest */

    /* Holds a layer's experts. With NULL they all stay in memory, unless they are a model's that
     * does not fit there: that gets a cache of its own. */
    moekit_cache *cache;

    /* Runs a layer or a residual, in fast or f32 precision; NULL for the CPU. `device_memory` is
     * the bytes there for each layer's routed experts, and 0 takes them all. The CPU computes the
     * rest, whose weights must then outlive the layer. */
    moekit_device *device;
    int64_t device_memory;
} moekit_options;

static inline moekit_options moekit_default_options(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_options);
}

MOEKIT_API const char *moekit_version(void);

/* The instruction sets that this machine can run, slowest first; NULL past the last. */
MOEKIT_API const char *moekit_isa_name(int64_t index);

/* Scratch memory for one call at a time. One workspace serves any number of layers. It grows to a
 * bound that does not depend on the number of tokens, and calls then allocate nothing, but to load
 * an expert or in reference precision. */
typedef struct moekit_workspace moekit_workspace;

MOEKIT_API moekit_status moekit_workspace_create(moekit_workspace **workspace, moekit_error *error);

/* For hosts whose thread count changes from call to call: a call that is given this workspace runs
 * on `threads` instead of its options' count. 0 undoes that. */
MOEKIT_API moekit_status moekit_workspace_set_threads(moekit_workspace *workspace, int64_t threads,
                                                      moekit_error *error);

MOEKIT_API int64_t moekit_workspace_bytes(const moekit_workspace *workspace);
MOEKIT_API void moekit_workspace_free(moekit_workspace *workspace);

#ifdef __cplusplus
}
#endif
#endif
