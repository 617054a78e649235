/* The part of ggml's public types that the plug-in uses. They are the same in every supported
 * version, which tests/llama.cpp/test_declarations.py checks against ggml's own headers. */
#ifndef HOST_TYPES_H
#define HOST_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GGUF_MAGIC "GGUF"

enum { GGML_MAX_DIMS = 4, GGML_MAX_SRC = 10, GGML_MAX_NAME = 64, GGML_DEFAULT_N_THREADS = 4 };
enum { GGML_TENSOR_FLAG_OUTPUT = 2, GGML_TENSOR_FLAG_COMPUTE = 16 };

enum ggml_status { GGML_STATUS_ALLOC_FAILED = -2, GGML_STATUS_FAILED, GGML_STATUS_SUCCESS };
enum ggml_type { GGML_TYPE_F32 = 0, GGML_TYPE_I8 = 24, GGML_TYPE_I32 = 26 };
enum ggml_backend_buffer_usage { GGML_BACKEND_BUFFER_USAGE_WEIGHTS = 1 };
enum ggml_backend_dev_type {
    GGML_BACKEND_DEVICE_TYPE_CPU,
    GGML_BACKEND_DEVICE_TYPE_GPU,
    GGML_BACKEND_DEVICE_TYPE_IGPU,
    GGML_BACKEND_DEVICE_TYPE_ACCEL,
};

/* These numbers differ between versions, so only their names are compared: see operations.h. */
enum ggml_op { GGML_OP_NONE };
enum ggml_unary_op { GGML_UNARY_OP_ABS };
enum ggml_glu_op { GGML_GLU_OP_REGLU };

struct ggml_cgraph;
struct ggml_context;
struct ggml_threadpool;
struct gguf_context;
typedef struct ggml_backend *ggml_backend_t;
typedef struct ggml_backend_buffer *ggml_backend_buffer_t;
typedef struct ggml_backend_buffer_type *ggml_backend_buffer_type_t;
typedef struct ggml_backend_device *ggml_backend_dev_t;
typedef struct ggml_backend_reg *ggml_backend_reg_t;
typedef uint8_t ggml_guid[16];

struct ggml_tensor {
    enum ggml_type type;
    ggml_backend_buffer_t buffer;
    int64_t ne[GGML_MAX_DIMS]; /* elements, fastest dimension first */
    size_t nb[GGML_MAX_DIMS];  /* strides in bytes */
    enum ggml_op op;
    int32_t op_params[16];
    int32_t flags;
    struct ggml_tensor *src[GGML_MAX_SRC];
    struct ggml_tensor *view_src;
    size_t view_offs;
    void *data;
    char name[GGML_MAX_NAME];
    void *extra;
    char padding[8];
};

struct ggml_init_params {
    size_t mem_size;
    void *mem_buffer;
    bool no_alloc;
};

struct gguf_init_params {
    bool no_alloc;
    struct ggml_context **ctx;
};

struct ggml_threadpool_params {
    bool cpumask[512];
    int n_threads, prio;
    uint32_t poll;
    bool strict_cpu, paused;
};

struct ggml_backend_feature {
    const char *name, *value;
};

struct ggml_backend_dev_props {
    const char *name, *description;
    size_t memory_free, memory_total;
    enum ggml_backend_dev_type type;
    const char *device_id;
    struct {
        bool async, host_buffer, buffer_from_host_ptr, events;
    } caps; /* later versions add flags, which fit in the padding */
};

#endif
