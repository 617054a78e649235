/* The ggml that has loaded the plug-in. One binary serves many versions, so it includes none of
 * ggml's headers and links to none of its libraries. */
#ifndef HOST_H
#define HOST_H

#include "host_functions.h"
#include "host_tables.h"
#include "host_types.h"
#include <string.h>

/* Each function is a pointer under ggml's own name, which nothing outside the plug-in can see. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are parts of a declaration */
#ifdef _WIN32 /* where no symbol is shared unasked */
#define HIDDEN
#else
#define HIDDEN __attribute__((visibility("hidden")))
#endif
#define AS_POINTER(result, name, parameters) extern HIDDEN result(*name) parameters;
#define AS_MEMBER(layout, result, name, parameters) result(*name) parameters;
#define AS_GAP(layout, name) void *name;
/* NOLINTEND(bugprone-macro-parentheses) */
HOST_FUNCTIONS(AS_POINTER)

/* The tables with every slot. The functions below leave out those that the host lacks. */
struct buffer_type_table {
    BUFFER_TYPE_SLOTS(AS_MEMBER, AS_GAP)
};
struct buffer_table {
    BUFFER_SLOTS(AS_MEMBER, AS_GAP)
};
struct backend_table {
    BACKEND_SLOTS(AS_MEMBER, AS_GAP)
};

/* Room for the longest form of each. Their fields lie where the host's layout has them. */
struct ggml_backend_buffer_type {
    void *words[sizeof(struct buffer_type_table) / sizeof(void *) + 2];
};
struct ggml_backend {
    void *words[sizeof(struct backend_table) / sizeof(void *) + 3];
};

struct ggml_backend_device {
    struct {
        DEVICE_SLOTS(AS_MEMBER, AS_GAP)
    } iface;
    ggml_backend_reg_t reg;
    void *context;
};

struct ggml_backend_reg {
    int api_version;
    struct {
        REGISTRY_SLOTS(AS_MEMBER, AS_GAP)
    } iface;
    void *context;
};

/* Finds the functions of the ggml that holds the code at `caller`, and its layout. For a host that
 * it does not know, says why and returns false. */
bool host_connect(const void *caller);

int host_api_version(void);

void host_make_buffer_type(struct ggml_backend_buffer_type *type,
                           const struct buffer_type_table *table, ggml_backend_dev_t device);

ggml_backend_buffer_t host_make_buffer(ggml_backend_buffer_type_t type,
                                       const struct buffer_table *table, void *context,
                                       size_t size);
void *host_buffer_context(ggml_backend_buffer_t buffer);

void host_make_backend(struct ggml_backend *backend, const struct backend_table *table,
                       ggml_guid *guid, ggml_backend_dev_t device);

#endif
