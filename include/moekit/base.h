/* Errors, options and the workspace, which every other part of moekit uses.
 *
 * Structs that begin with `size` may grow in later releases. Start from their moekit_default_*()
 * call, which fills in the size that your program was compiled with. A struct that the library only
 * fills, as in a describe or count call, may also start as zeros. A field called `padding` is never
 * used: it makes sure that a new field changes the size. */
#ifndef MOEKIT_BASE_H
#define MOEKIT_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#if !defined(_WIN32)
#define MOEKIT_API __attribute__((visibility("default")))
#elif defined(MOEKIT_EXPORTS)
#define MOEKIT_API __declspec(dllexport)
#else
#define MOEKIT_API
#endif

/* Declares a field that also answers to an earlier name. The two names share their bytes through an
 * anonymous union. Compilers would ask for braces around it in a positional initializer, so that
 * warning is turned off. Define MOEKIT_NO_EARLIER_FIELD_NAMES to get plain fields and keep it. */
#ifdef MOEKIT_NO_EARLIER_FIELD_NAMES
#define MOEKIT_RENAMED(type, name, earlier_name) __typeof__(type) name
#elif defined(_MSC_VER) && !defined(__clang__)
#define MOEKIT_RENAMED(type, ...)                                                                  \
    union {                                                                                        \
        __typeof__(type) __VA_ARGS__;                                                              \
    }
#else
#pragma GCC diagnostic ignored "-Wmissing-braces"
#define MOEKIT_RENAMED(type, ...)                                                                  \
    __extension__ union { __typeof__(type) __VA_ARGS__; }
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
    MOEKIT_ERR_INTERRUPTED = 8, /* see moekit_set_interrupt_check() */
} moekit_status;

/* This is written only when a call fails, and any call accepts NULL for it. The message is one line
 * of printable UTF-8. */
typedef struct moekit_error {
    moekit_status status;
    char message[1020];
} moekit_error;

#define MOEKIT_MAX_DIMENSION 1048576 /* rows or columns of one matrix */
#define MOEKIT_MAX_EXPERTS 65536
#define MOEKIT_MAX_TOP_K 1024 /* experts per token */
#define MOEKIT_MAX_THREADS 1024

#define MOEKIT_MAX_SLOTS MOEKIT_MAX_TOP_K /* its earlier name */

/* How the experts' activations are rounded. Routers and residual streams never round theirs.
 *
 * FAST gives int8 activations a scale for each 32 values or fewer, or for each 256 if the
 * weights have two levels of scales, as K-quants do. FINE uses one for each 32 there too, except
 * for the codebook types other than IQ1_S. Both round NF4's 16 values to multiples of 1/124.
 *
 * BF16 rounds the input and each projection's result to nearest even. The activation is formed
 * in f32, multiplied by the routing weight, and rounded before the down projection. If that
 * projection has a bias, the routing weight comes after it instead. The experts are added in f32
 * by ascending id, with the shared one last, and the sum is rounded once. A CPU's BF16
 * instructions are used only for BF16 and FP8 weights, and take subnormal numbers as zeros. */
typedef enum moekit_precision {
    MOEKIT_PRECISION_FAST = 0,      /* block-quantised int8 activations for integer weights */
    MOEKIT_PRECISION_F32 = 1,       /* f32 activations on vector kernels */
    MOEKIT_PRECISION_BF16 = 2,      /* f32 sums with DeepSeek's bf16 rounding points */
    MOEKIT_PRECISION_REFERENCE = 3, /* slow scalar loops in double, which define the result */
    MOEKIT_PRECISION_FINE = 4,      /* FAST, with finer activation scales for K-quants */
} moekit_precision;

/* Both round to nearest, without calibration. FP8 counts as a float, and is converted too. INT4
 * keeps its accuracy for weights down to about 1e-5. */
typedef enum moekit_quantize {
    MOEKIT_QUANTIZE_NONE = 0,
    MOEKIT_QUANTIZE_INT8 = 1,
    MOEKIT_QUANTIZE_INT4 = 2,
} moekit_quantize;

/* How the codebook types, IQ1_S to IQ3_S, are held in memory. Both ways give the same bits. */
typedef enum moekit_codebooks {
    /* Expanded on a device, and for a checkpoint that has no cache and would take at most half of
     * the available memory that way. Otherwise as indices. */
    MOEKIT_CODEBOOKS_AUTO = 0,
    MOEKIT_CODEBOOKS_INDICES = 1,  /* within a tenth of the stored size; not with a device */
    MOEKIT_CODEBOOKS_EXPANDED = 2, /* 1.25 to 2 times the stored size, and less work to multiply */
} moekit_codebooks;

typedef struct moekit_cache moekit_cache;               /* see cache.h */
typedef struct moekit_cluster moekit_cluster;           /* see cluster.h */
typedef struct moekit_device moekit_device;             /* see device.h */
typedef struct moekit_device_cache moekit_device_cache; /* see device_cache.h */

typedef struct moekit_options {
    size_t size;
    moekit_precision precision;
    /* Quantises experts as they load, if they are floats or wider integers. */
    moekit_quantize quantize;
    int64_t threads; /* the most to use; 0 is one for each available CPU */
    const char *isa; /* a name from moekit_isa_name(), or NULL for the default */

    /* The cache that holds a layer's experts. With NULL they all stay in memory, except that a
     * model that does not fit in memory gets a cache of its own. */
    moekit_cache *cache;

    /* The device that runs a layer or a residual, in fast or f32 precision, or NULL for the CPU.
     * `device_memory` is how many bytes each layer's routed experts may take there, and 0 puts them
     * all there. The CPU computes the rest, whose weights must then outlive the layer. */
    moekit_device *device;
    int64_t device_memory;

    moekit_codebooks codebooks;

    /* A cache on `device` that holds the routed experts of many layers, in place of
     * `device_memory`, or NULL. */
    moekit_device_cache *device_cache;

    /* The ranks over which a layer's routed experts are spread, or NULL. */
    moekit_cluster *cluster;

    /* The packed file that a layer's experts come from: see packed.h. Its quantisation applies, so
     * `quantize` must be that or none. With NULL, a model's layers use the file beside the model
     * that has the quantisation asked for, if there is one. With "" they use none. */
    const char *packed;
} moekit_options;

static inline moekit_options moekit_default_options(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_options);
}

MOEKIT_API const char *moekit_version(void);

/* Names the instruction sets that this machine can run. The last is the default, and past it the
 * result is NULL. On a CPU with AMX, this asks the system for the use of the tiles. */
MOEKIT_API const char *moekit_isa_name(int64_t index);

/* Lets a host stop long calls, for example on Ctrl-C. The calling thread's later calls run `check`
 * on that thread between their chunks of work, at most ten times a second. If it returns true, the
 * call fails with MOEKIT_ERR_INTERRUPTED and its outputs are incomplete. NULL removes the check. */
typedef bool moekit_interrupt_check(void *context);
MOEKIT_API void moekit_set_interrupt_check(moekit_interrupt_check *check, void *context);

/* Scratch memory for one call at a time. One workspace serves any number of layers. It grows to a
 * bound that does not depend on the number of tokens. After that, calls allocate only to load an
 * expert or in reference precision. */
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
