/* The buffer type that receives a model's weights. It is not host memory to ggml, so nothing but
 * the plug-in reads a tensor's address, and the bytes need not be there. */
#ifndef BUFFER_H
#define BUFFER_H

#include <ggml-backend-impl.h>

extern struct ggml_backend_buffer_type weights_buffer_type;

static inline bool is_in_our_buffer(const struct ggml_tensor *tensor) {
    if (tensor->view_src) tensor = tensor->view_src;
    return tensor->buffer && tensor->buffer->buft == &weights_buffer_type;
}

#endif
