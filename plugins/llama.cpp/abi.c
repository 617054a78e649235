#include "abi.h"

#include "log.h"
#include <ggml-backend-impl.h>

static bool same_version(void) {
    const char *host = ggml_version();
    size_t length = strcspn(host, "-+"); /* as in "0.9.4-dev" */
    return length == strlen(BUILT_FOR_GGML) && strncmp(host, BUILT_FOR_GGML, length) == 0;
}

/* Room for a host whose structs are longer than ours. */
union probe {
    struct ggml_backend_buffer_type type;
    struct ggml_backend_buffer buffer;
    struct ggml_backend backend;
    struct ggml_backend_device device;
    void *room[256];
};

/* Each struct has a field after its table of functions, and the host has a getter for it. A slot
 * more or less in the table moves that field. */
static const char *differing_struct(void) {
    static union probe type, buffer, backend, device;
    static struct ggml_backend_reg registry;
    static struct ggml_tensor tensor;
    type.type.device = backend.backend.device = &device.device;
    buffer.buffer.buft = &type.type;
    device.device.reg = &registry;
    if (ggml_backend_buft_get_device(&type.type) != &device.device) return "the buffer type struct";
    if (ggml_backend_buffer_get_type(&buffer.buffer) != &type.type) return "the buffer struct";
    if (ggml_backend_get_device(&backend.backend) != &device.device) return "the back end struct";
    if (ggml_backend_dev_backend_reg(&device.device) != &registry) return "the device struct";
    return ggml_get_name(&tensor) == tensor.name ? NULL : "the tensor struct";
}

#define NAMED(prefix, name)                                                                        \
    { prefix##name, #name }
#define OP(name) NAMED(GGML_OP_, name)
#define UNARY(name) NAMED(GGML_UNARY_OP_, name)

/* Types and gated activations are told apart by the host's names, so their numbers may differ. */
static bool same_operations(void) {
    /* Ascending, so as to stop at a difference before reading past the host's list. */
    static const struct {
        int number;
        const char *name;
    } ops[] = {OP(NONE),    OP(ADD),    OP(ADD_ID),  OP(MUL),        OP(DIV),      OP(SQR),
               OP(LOG),     OP(REPEAT), OP(MUL_MAT), OP(MUL_MAT_ID), OP(SCALE),    OP(CONT),
               OP(RESHAPE), OP(VIEW),   OP(PERMUTE), OP(TRANSPOSE),  OP(GET_ROWS), OP(CLAMP),
               OP(POOL_1D), OP(UNARY),  OP(GLU)},
      unaries[] = {UNARY(RELU), UNARY(SILU), UNARY(EXP)};
    for (size_t i = 0; i < sizeof ops / sizeof *ops; i++)
        if (strcmp(ggml_op_name(ops[i].number), ops[i].name) != 0) return false;
    for (size_t i = 0; i < sizeof unaries / sizeof *unaries; i++)
        if (strcmp(ggml_unary_op_name(unaries[i].number), unaries[i].name) != 0) return false;
    return true;
}

bool abi_matches(void) {
    const char *difference = same_version() ? differing_struct() : "the version";
    if (!difference && !same_operations()) difference = "the numbering of operations";
    if (difference)
        log_line("not loaded: it was built for ggml %s, this program has ggml %s, and %s differs. "
                 "Build the plug-in against this program's own source tree",
                 BUILT_FOR_GGML, ggml_version(), difference);
    return !difference;
}
