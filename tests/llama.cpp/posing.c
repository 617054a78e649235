/* Loads the plug-in as a ggml of the future would. Its own two functions hide the real host's.
 * usage: posing PLUGIN VERSION [grown]    The last gives the buffer type's table many more slots.
 */
#include <dlfcn.h>
#include <ggml-backend.h>

static const char *version;
static bool grown;

const char *ggml_version(void) { return version; }

ggml_backend_dev_t ggml_backend_buft_get_device(ggml_backend_buffer_type_t buft) {
    ggml_backend_dev_t (*real)(ggml_backend_buffer_type_t) = dlsym(RTLD_NEXT, __func__);
    return grown ? ((ggml_backend_dev_t *)buft)[20] : real(buft);
}

int main(int argc, char **argv) {
    version = argv[2];
    grown = argc > 3;
    void *plugin = dlopen(argv[1], RTLD_NOW);
    if (!plugin || ggml_backend_dev_count() == 0) return 2;
    void *(*init)(void) = dlsym(plugin, "ggml_backend_init");
    return init() == NULL;
}
