/* ggml's tables of back end functions, slot by slot. So far they have changed only by gaining
 * slots, so each slot says which layout first had it. A slot is
 *
 *     USED(layout, result, name, parameters)   or   UNUSED(layout, name)
 *
 * To support a new ggml, add a layout, its slots, and its headers to the tests. */
#ifndef HOST_TABLES_H
#define HOST_TABLES_H

/* X(layout, the API version that the loader wants). Layout 0 is that of ggml 0.9, 1 of 0.10 to
 * 0.25, and 2 of 1.0. */
#define LAYOUTS(X) X(0, 2) X(1, 2) X(2, 3)

/* clang-format off */
#define BUFFER_TYPE_SLOTS(USED, UNUSED)                                                            \
    USED(0, const char *, get_name, (ggml_backend_buffer_type_t))                                  \
    USED(0, ggml_backend_buffer_t, alloc_buffer, (ggml_backend_buffer_type_t, size_t))             \
    UNUSED(2, alloc_buffer_n)                                                                      \
    USED(0, size_t, get_alignment, (ggml_backend_buffer_type_t))                                   \
    UNUSED(0, get_max_size)                                                                        \
    USED(0, size_t, get_alloc_size, (ggml_backend_buffer_type_t, const struct ggml_tensor *))      \
    UNUSED(2, get_alloc_size_n)                                                                    \
    USED(0, bool, is_host, (ggml_backend_buffer_type_t))

#define BUFFER_SLOTS(USED, UNUSED)                                                                 \
    USED(0, void, free_buffer, (ggml_backend_buffer_t))                                            \
    USED(0, void *, get_base, (ggml_backend_buffer_t))                                             \
    USED(0, enum ggml_status, init_tensor, (ggml_backend_buffer_t, struct ggml_tensor *))          \
    UNUSED(0, memset_tensor)                                                                       \
    USED(0, void, set_tensor,                                                                      \
         (ggml_backend_buffer_t, struct ggml_tensor *, const void *, size_t, size_t))              \
    USED(0, void, get_tensor,                                                                      \
         (ggml_backend_buffer_t, const struct ggml_tensor *, void *, size_t, size_t))              \
    UNUSED(1, set_tensor_2d) UNUSED(1, get_tensor_2d)                                              \
    UNUSED(0, cpy_tensor)                                                                          \
    USED(0, void, clear, (ggml_backend_buffer_t, uint8_t))                                         \
    UNUSED(0, reset)                                                                               \
    UNUSED(2, set_tensor_n) UNUSED(2, get_tensor_n) UNUSED(2, cpy_tensor_n)

#define BACKEND_SLOTS(USED, UNUSED)                                                                \
    USED(0, const char *, get_name, (ggml_backend_t))                                              \
    USED(0, void, free, (ggml_backend_t))                                                          \
    UNUSED(0, set_tensor_async) UNUSED(0, get_tensor_async)                                        \
    UNUSED(1, set_tensor_2d_async) UNUSED(1, get_tensor_2d_async)                                  \
    UNUSED(0, cpy_tensor_async) UNUSED(0, synchronize)                                             \
    UNUSED(0, graph_plan_create) UNUSED(0, graph_plan_free)                                        \
    UNUSED(0, graph_plan_update) UNUSED(0, graph_plan_compute)                                     \
    USED(0, enum ggml_status, graph_compute, (ggml_backend_t, struct ggml_cgraph *))               \
    UNUSED(0, event_record) UNUSED(0, event_wait) UNUSED(0, graph_optimize)

/* These two are the same in every layout, so the plug-in uses them as plain structs. */
#define DEVICE_SLOTS(USED, UNUSED)                                                                 \
    USED(0, const char *, get_name, (ggml_backend_dev_t))                                          \
    USED(0, const char *, get_description, (ggml_backend_dev_t))                                   \
    USED(0, void, get_memory, (ggml_backend_dev_t, size_t *, size_t *))                            \
    USED(0, enum ggml_backend_dev_type, get_type, (ggml_backend_dev_t))                            \
    USED(0, void, get_props, (ggml_backend_dev_t, struct ggml_backend_dev_props *))                \
    USED(0, ggml_backend_t, init_backend, (ggml_backend_dev_t, const char *))                      \
    USED(0, ggml_backend_buffer_type_t, get_buffer_type, (ggml_backend_dev_t))                     \
    UNUSED(0, get_host_buffer_type) UNUSED(0, buffer_from_host_ptr)                                \
    USED(0, bool, supports_op, (ggml_backend_dev_t, const struct ggml_tensor *))                   \
    USED(0, bool, supports_buft, (ggml_backend_dev_t, ggml_backend_buffer_type_t))                 \
    UNUSED(0, offload_op) UNUSED(0, event_new) UNUSED(0, event_free) UNUSED(0, event_synchronize)

#define REGISTRY_SLOTS(USED, UNUSED)                                                               \
    USED(0, const char *, get_name, (ggml_backend_reg_t))                                          \
    USED(0, size_t, get_device_count, (ggml_backend_reg_t))                                        \
    USED(0, ggml_backend_dev_t, get_device, (ggml_backend_reg_t, size_t))                          \
    USED(0, void *, get_proc_address, (ggml_backend_reg_t, const char *))
/* clang-format on */

#endif
