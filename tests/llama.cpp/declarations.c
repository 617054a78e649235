/* Prints the sizes, offsets and constants that the plug-in relies on. With -DLAYOUT=N they come
 * from ggml's real headers, and the compiler also checks the plug-in's tables and functions against
 * those. Without, they come from the plug-in's own declarations. */
#include <stdio.h>

#ifndef LAYOUT
#include "../../plugins/llama.cpp/host_types.h"
#else
#include "../../plugins/llama.cpp/host_functions.h"
#include "../../plugins/llama.cpp/host_tables.h"
#include <ggml-backend-impl.h>
#include <gguf.h>

#define CHECK(condition) _Static_assert(condition, #condition);
#define HAS_TYPE(value, type) CHECK(__builtin_types_compatible_p(__typeof__(value), type))

#define CHECK_FUNCTION(result, name, parameters) HAS_TYPE(&name, result(*) parameters)
HOST_FUNCTIONS(CHECK_FUNCTION)
CHECK_FUNCTION(ggml_backend_buffer_t, ggml_backend_buffer_init,
               (ggml_backend_buffer_type_t, struct ggml_backend_buffer_i, void *, size_t))

#define CHECK_VERSION(layout, version)                                                             \
    CHECK(layout != LAYOUT || version == GGML_BACKEND_API_VERSION)
LAYOUTS(CHECK_VERSION)

/* Keeps a slot if this layout has it. */
#define FROM_0(...) __VA_ARGS__
#if LAYOUT >= 1
#define FROM_1 FROM_0
#else
#define FROM_1(...)
#endif
#if LAYOUT >= 2
#define FROM_2 FROM_0
#else
#define FROM_2(...)
#endif

#define MEMBER(layout, result, name, parameters) FROM_##layout(result(*name) parameters;)
#define GAP(layout, name) FROM_##layout(void *name;)
#define CHECK_GAP(layout, name) FROM_##layout(CHECK(offsetof(ours, name) == offsetof(real, name)))
#define CHECK_MEMBER(layout, result, name, parameters)                                             \
    CHECK_GAP(layout, name) FROM_##layout(HAS_TYPE(((real *)0)->name, result(*) parameters))

/* `owner` holds the table after `words` pointers, and `next` follows it. */
#define CHECK_TABLE(SLOTS, owner, words, next)                                                     \
    void check_##owner(void) {                                                                     \
        typedef struct owner##_i real;                                                             \
        typedef struct {                                                                           \
            SLOTS(MEMBER, GAP)                                                                     \
        } ours;                                                                                    \
        SLOTS(CHECK_MEMBER, CHECK_GAP)                                                             \
        CHECK(offsetof(struct owner, iface) == words * sizeof(void *))                             \
        CHECK(offsetof(struct owner, next) == words * sizeof(void *) + sizeof(ours))               \
    }
CHECK_TABLE(BUFFER_TYPE_SLOTS, ggml_backend_buffer_type, 0, device)
CHECK_TABLE(BUFFER_SLOTS, ggml_backend_buffer, 0, buft)
CHECK_TABLE(BACKEND_SLOTS, ggml_backend, 1, device)
CHECK_TABLE(DEVICE_SLOTS, ggml_backend_device, 0, reg)
CHECK_TABLE(REGISTRY_SLOTS, ggml_backend_reg, 1, context)

/* After the field that follows its table, each struct that the plug-in makes has only a context. */
#define CHECK_CONTEXT(owner, next)                                                                 \
    CHECK(offsetof(struct owner, context) == offsetof(struct owner, next) + sizeof(void *))
#define CHECK_END(owner, next)                                                                     \
    CHECK_CONTEXT(owner, next)                                                                     \
    CHECK(sizeof(struct owner) == offsetof(struct owner, context) + sizeof(void *))
CHECK_CONTEXT(ggml_backend_buffer, buft)
CHECK_END(ggml_backend_buffer_type, device)
CHECK_END(ggml_backend, device)
CHECK_END(ggml_backend_device, reg)
#endif

#define VALUE(value) printf("%s %ld\n", #value, (long)(value));
#define SIZE(type) VALUE(sizeof(struct type))
#define FIELD(type, name) VALUE(offsetof(struct type, name)) VALUE(sizeof(((struct type *)0)->name))

/* clang-format off */
/* NOLINTBEGIN(bugprone-sizeof-expression): some fields are pointers */
int main(void) {
    VALUE(GGML_MAX_DIMS) VALUE(GGML_MAX_SRC) VALUE(GGML_MAX_NAME) VALUE(GGML_DEFAULT_N_THREADS)
    VALUE(GGML_TENSOR_FLAG_OUTPUT) VALUE(GGML_TENSOR_FLAG_COMPUTE)
    VALUE(GGML_STATUS_ALLOC_FAILED) VALUE(GGML_STATUS_FAILED) VALUE(GGML_STATUS_SUCCESS)
    VALUE(GGML_TYPE_F32) VALUE(GGML_TYPE_I8) VALUE(GGML_TYPE_I32) VALUE(GGML_OP_NONE)
    VALUE(GGML_BACKEND_BUFFER_USAGE_WEIGHTS) VALUE(sizeof(ggml_guid))
    VALUE(GGML_BACKEND_DEVICE_TYPE_CPU) VALUE(GGML_BACKEND_DEVICE_TYPE_GPU)
    VALUE(GGML_BACKEND_DEVICE_TYPE_IGPU) VALUE(GGML_BACKEND_DEVICE_TYPE_ACCEL)

    SIZE(ggml_tensor) FIELD(ggml_tensor, type) FIELD(ggml_tensor, buffer) FIELD(ggml_tensor, ne)
    FIELD(ggml_tensor, nb) FIELD(ggml_tensor, op) FIELD(ggml_tensor, op_params)
    FIELD(ggml_tensor, flags) FIELD(ggml_tensor, src) FIELD(ggml_tensor, view_src)
    FIELD(ggml_tensor, view_offs) FIELD(ggml_tensor, data) FIELD(ggml_tensor, name)
    FIELD(ggml_tensor, extra)

    SIZE(ggml_init_params) FIELD(ggml_init_params, mem_size) FIELD(ggml_init_params, no_alloc)
    SIZE(gguf_init_params) FIELD(gguf_init_params, no_alloc)
    SIZE(ggml_threadpool_params) FIELD(ggml_threadpool_params, poll)
    SIZE(ggml_backend_feature) FIELD(ggml_backend_feature, name)

    SIZE(ggml_backend_dev_props) FIELD(ggml_backend_dev_props, name)
    FIELD(ggml_backend_dev_props, description) FIELD(ggml_backend_dev_props, type)
    FIELD(ggml_backend_dev_props, caps.async) FIELD(ggml_backend_dev_props, caps.events)
    return puts(GGUF_MAGIC) < 0;
}
/* NOLINTEND(bugprone-sizeof-expression) */
/* clang-format on */
