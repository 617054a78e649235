#include "host.h"

#include "log.h"
#include "system.h"
#include <stdlib.h>

#define KNOWN_VERSIONS "0.9.8 to 1.0"
enum { NEWEST_MAJOR = 1, PROBE_WORDS = 256 };

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are parts of a declaration */
#define DEFINE(result, name, parameters) result(*name) parameters;
HOST_FUNCTIONS(DEFINE)

/* It takes the table by value. A struct of this size is passed in memory, so a host with a shorter
 * table reads only its own part. */
static ggml_backend_buffer_t (*ggml_backend_buffer_init)(ggml_backend_buffer_type_t,
                                                         struct buffer_table, void *, size_t);

#define API_VERSION(layout, version) version,
static const int api_versions[] = {LAYOUTS(API_VERSION)};

/* For each slot of a table, the first layout that has it. */
#define FIRST(layout, ...) layout,
static const int type_slots[] = {BUFFER_TYPE_SLOTS(FIRST, FIRST)};
static const int buffer_slots[] = {BUFFER_SLOTS(FIRST, FIRST)};
static const int backend_slots[] = {BACKEND_SLOTS(FIRST, FIRST)};
static const int device_slots[] = {DEVICE_SLOTS(FIRST, FIRST)};

static int layout;

static int count_slots(const int *slots, int count) {
    int present = 0;
    for (int i = 0; i < count; i++) present += slots[i] <= layout;
    return present;
}

/* Copies the slots that the host has, and returns the word after them. */
static void **lay_out(void **words, const void *table, const int *slots, int count) {
    for (int i = 0; i < count; i++)
        if (slots[i] <= layout) memcpy(words++, (void *const *)table + i, sizeof *words);
    return words;
}

/* Returns the name of one that is missing, or NULL. */
static const char *find_functions(const void *caller) {
#define ROW(result, name, parameters) {#name, &(name)},
    static const struct {
        const char *name;
        void *pointer;
    } functions[] = {HOST_FUNCTIONS(ROW) ROW(, ggml_backend_buffer_init, )};
    for (int i = 0; i < COUNT(functions); i++) {
        void *address = system_find_function(caller, functions[i].name);
        if (!address) return functions[i].name;
        memcpy(functions[i].pointer, &address, sizeof address);
    }
    return NULL;
}

/* Each struct has a field after its table, and the host has a getter for it. Given words that hold
 * their own addresses, the getter tells how long its table is. */
static bool has_layout(void) {
    static void *probe[PROBE_WORDS];
    for (int i = 0; i < PROBE_WORDS; i++) probe[i] = &probe[i];
    void *object = probe;
    return ggml_backend_buft_get_device(object) ==
               probe[count_slots(type_slots, COUNT(type_slots))] &&
           ggml_backend_buffer_get_type(object) ==
               probe[count_slots(buffer_slots, COUNT(buffer_slots))] &&
           ggml_backend_get_device(object) ==
               probe[1 + count_slots(backend_slots, COUNT(backend_slots))] &&
           ggml_backend_dev_backend_reg(object) ==
               probe[count_slots(device_slots, COUNT(device_slots))] &&
           ggml_get_name(object) == ((struct ggml_tensor *)object)->name;
}

/* Sets the layout. Returns what is unknown about the host, or NULL. */
static const char *find_layout(void) {
    if (strtol(ggml_version(), NULL, 10) > NEWEST_MAJOR) return "major version";
    for (layout = 0; !has_layout();)
        if (++layout == COUNT(api_versions)) return "layout of structs";
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    bool same = !cpu || cpu->reg->api_version == host_api_version();
    return same ? NULL : "back end API version";
}

bool host_connect(const void *caller) {
    const char *missing = find_functions(caller), *unknown = missing ? NULL : find_layout();
    if (missing && !ggml_version)
        log_line("not loaded: this program shares no ggml with plug-ins, or a very old one. The "
                 "plug-in knows ggml " KNOWN_VERSIONS ", as shared libraries");
    else if (missing)
        log_line(
            "not loaded: this program's ggml %s lacks %s. The plug-in knows ggml " KNOWN_VERSIONS
            ": update llama.cpp",
            ggml_version(), missing);
    else if (unknown)
        log_line("not loaded: this program's ggml %s has an unknown %s. The plug-in knows "
                 "ggml " KNOWN_VERSIONS ": update moekit",
                 ggml_version(), unknown);
    return !missing && !unknown;
}

int host_api_version(void) { return api_versions[layout]; }

void host_make_buffer_type(struct ggml_backend_buffer_type *type,
                           const struct buffer_type_table *table, ggml_backend_dev_t device) {
    *lay_out(type->words, table, type_slots, COUNT(type_slots)) = device;
}

ggml_backend_buffer_t host_make_buffer(ggml_backend_buffer_type_t type,
                                       const struct buffer_table *table, void *context,
                                       size_t size) {
    struct buffer_table laid_out = {0};
    lay_out((void **)&laid_out, table, buffer_slots, COUNT(buffer_slots));
    return ggml_backend_buffer_init(type, laid_out, context, size);
}

/* After the table come the type and the context. */
void *host_buffer_context(ggml_backend_buffer_t buffer) {
    return ((void **)buffer)[count_slots(buffer_slots, COUNT(buffer_slots)) + 1];
}

void host_make_backend(struct ggml_backend *backend, const struct backend_table *table,
                       ggml_guid *guid, ggml_backend_dev_t device) {
    backend->words[0] = guid;
    *lay_out(backend->words + 1, table, backend_slots, COUNT(backend_slots)) = device;
}
