/* The buffers that receive a model's weights. */
#ifndef BUFFER_H
#define BUFFER_H

#include "host.h"

/* The type that the device offers. It is host memory to ggml, so that --fit counts it as RAM, and a
 * GPU can borrow or cache what it holds. */
extern struct ggml_backend_buffer_type weights_buffer_type;

/* Where no GPU needs the weights, the buffer that is really allocated has this type. It is not host
 * memory, so nothing but the plug-in reads a tensor's address, and the bytes need not be there. */
extern struct ggml_backend_buffer_type packed_buffer_type;

void buffer_types_make(ggml_backend_dev_t device);

static inline bool is_our_buffer_type(ggml_backend_buffer_type_t type) {
    return type == &weights_buffer_type || type == &packed_buffer_type;
}

static inline bool is_in_our_buffer(const struct ggml_tensor *tensor) {
    if (tensor->view_src) tensor = tensor->view_src;
    return tensor->buffer && is_our_buffer_type(ggml_backend_buffer_get_type(tensor->buffer));
}

#endif
