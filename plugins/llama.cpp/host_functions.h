/* The functions of ggml that the plug-in calls, as X(result, name, parameters). */
#ifndef HOST_FUNCTIONS_H
#define HOST_FUNCTIONS_H

/* clang-format off */
#define HOST_FUNCTIONS(X)                                                                          \
    X(const char *, ggml_version, (void))                                                          \
    X(const char *, ggml_get_name, (const struct ggml_tensor *))                                   \
    X(const char *, ggml_type_name, (enum ggml_type))                                              \
    X(const char *, ggml_op_name, (enum ggml_op))                                                  \
    X(const char *, ggml_unary_op_name, (enum ggml_unary_op))                                      \
    X(const char *, ggml_glu_op_name, (enum ggml_glu_op))                                          \
    X(enum ggml_unary_op, ggml_get_unary_op, (const struct ggml_tensor *))                         \
    X(enum ggml_glu_op, ggml_get_glu_op, (const struct ggml_tensor *))                             \
    X(bool, ggml_is_quantized, (enum ggml_type))                                                   \
    X(bool, ggml_is_contiguous, (const struct ggml_tensor *))                                      \
    X(bool, ggml_is_empty, (const struct ggml_tensor *))                                           \
    X(bool, ggml_are_same_shape, (const struct ggml_tensor *, const struct ggml_tensor *))         \
    X(size_t, ggml_element_size, (const struct ggml_tensor *))                                     \
    X(size_t, ggml_nbytes, (const struct ggml_tensor *))                                           \
    X(int64_t, ggml_nelements, (const struct ggml_tensor *))                                       \
    X(int64_t, ggml_nrows, (const struct ggml_tensor *))                                           \
                                                                                                   \
    X(struct ggml_context *, ggml_init, (struct ggml_init_params))                                 \
    X(void, ggml_free, (struct ggml_context *))                                                    \
    X(size_t, ggml_graph_overhead_custom, (size_t, bool))                                          \
    X(struct ggml_cgraph *, ggml_new_graph_custom, (struct ggml_context *, size_t, bool))          \
    X(void, ggml_graph_add_node, (struct ggml_cgraph *, struct ggml_tensor *))                     \
    X(void, ggml_graph_clear, (struct ggml_cgraph *))                                              \
    X(int, ggml_graph_n_nodes, (struct ggml_cgraph *))                                             \
    X(struct ggml_tensor *, ggml_graph_node, (struct ggml_cgraph *, int))                          \
    /* Never called. It came with GGML_TENSOR_FLAG_COMPUTE, which the plug-in relies on. */        \
    X(struct ggml_tensor *, ggml_build_forward_select,                                             \
      (struct ggml_cgraph *, struct ggml_tensor **, int, int))                                     \
                                                                                                   \
    X(ggml_backend_buffer_type_t, ggml_backend_cpu_buffer_type, (void))                            \
    X(ggml_backend_buffer_t, ggml_backend_buft_alloc_buffer, (ggml_backend_buffer_type_t, size_t)) \
    X(size_t, ggml_backend_buft_get_alignment, (ggml_backend_buffer_type_t))                       \
    X(ggml_backend_dev_t, ggml_backend_buft_get_device, (ggml_backend_buffer_type_t))              \
    X(bool, ggml_backend_buft_is_host, (ggml_backend_buffer_type_t))                               \
    X(ggml_backend_buffer_t, ggml_backend_cpu_buffer_from_ptr, (void *, size_t))                   \
    X(void, ggml_backend_buffer_free, (ggml_backend_buffer_t))                                     \
    X(void *, ggml_backend_buffer_get_base, (ggml_backend_buffer_t))                               \
    X(ggml_backend_buffer_type_t, ggml_backend_buffer_get_type, (ggml_backend_buffer_t))           \
    X(enum ggml_backend_buffer_usage, ggml_backend_buffer_get_usage, (ggml_backend_buffer_t))      \
    X(void, ggml_backend_buffer_set_usage, (ggml_backend_buffer_t, enum ggml_backend_buffer_usage))\
    X(bool, ggml_backend_buffer_is_host, (ggml_backend_buffer_t))                                  \
    X(enum ggml_status, ggml_backend_tensor_alloc,                                                 \
      (ggml_backend_buffer_t, struct ggml_tensor *, void *))                                       \
    X(void, ggml_backend_tensor_set, (struct ggml_tensor *, const void *, size_t, size_t))         \
                                                                                                   \
    X(void, ggml_backend_free, (ggml_backend_t))                                                   \
    X(ggml_backend_dev_t, ggml_backend_get_device, (ggml_backend_t))                               \
    X(enum ggml_status, ggml_backend_graph_compute, (ggml_backend_t, struct ggml_cgraph *))        \
    X(size_t, ggml_backend_dev_count, (void))                                                      \
    X(ggml_backend_dev_t, ggml_backend_dev_get, (size_t))                                          \
    X(ggml_backend_dev_t, ggml_backend_dev_by_type, (enum ggml_backend_dev_type))                  \
    X(const char *, ggml_backend_dev_name, (ggml_backend_dev_t))                                   \
    X(enum ggml_backend_dev_type, ggml_backend_dev_type, (ggml_backend_dev_t))                     \
    X(ggml_backend_t, ggml_backend_dev_init, (ggml_backend_dev_t, const char *))                   \
    X(ggml_backend_reg_t, ggml_backend_dev_backend_reg, (ggml_backend_dev_t))                      \
    X(ggml_backend_buffer_type_t, ggml_backend_dev_buffer_type, (ggml_backend_dev_t))              \
    X(ggml_backend_buffer_type_t, ggml_backend_dev_host_buffer_type, (ggml_backend_dev_t))         \
    X(bool, ggml_backend_dev_supports_op, (ggml_backend_dev_t, const struct ggml_tensor *))        \
    X(bool, ggml_backend_dev_offload_op, (ggml_backend_dev_t, const struct ggml_tensor *))         \
    X(void *, ggml_backend_reg_get_proc_address, (ggml_backend_reg_t, const char *))               \
    X(void, ggml_threadpool_params_init, (struct ggml_threadpool_params *, int))                   \
                                                                                                   \
    X(struct gguf_context *, gguf_init_from_file, (const char *, struct gguf_init_params))         \
    X(void, gguf_free, (struct gguf_context *))                                                    \
    X(size_t, gguf_get_data_offset, (const struct gguf_context *))                                 \
    X(int64_t, gguf_get_n_tensors, (const struct gguf_context *))                                  \
    X(const char *, gguf_get_tensor_name, (const struct gguf_context *, int64_t))                  \
    X(size_t, gguf_get_tensor_offset, (const struct gguf_context *, int64_t))
/* clang-format on */

#endif
