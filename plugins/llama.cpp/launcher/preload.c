/* with-moekit preloads this library, to load the plug-in that lies beside it. Most of llama.cpp's
 * programs look for plug-ins only when they are given a tensor override, and any override makes
 * --fit give up. But all of them count ggml's devices before they load a model, and so does a
 * Python program that opens ggml much later. This library answers that call first.
 *
 * Every child process inherits it, so it depends on nothing but the C library. */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The user has asked for moekit, so the program does not go on without it. */
static _Noreturn void stop(const char *reason) {
    if (reason) fprintf(stderr, "moekit: not loaded: %s\n", reason);
    _exit(1);
}

/* A Python program opens ggml locally, where only the library that made the call can see it. */
static void *find(const char *name, const void *caller) {
    void *function = dlsym(RTLD_NEXT, name);
    Dl_info found;
    if (!function && dladdr(caller, &found)) {
        void *library = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
        if (library) function = dlsym(library, name);
    }
    return function;
}

static int is_plugin(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    return strstr(library->dlpi_name, "libggml-moekit.so") != NULL;
}

static bool has_plugin(void) { return dl_iterate_phdr(is_plugin, NULL) != 0; }

static void load_plugin(void *(*load)(const char *path)) {
    Dl_info self;
    char path[PATH_MAX];
    if (!load || !dladdr(load_plugin, &self)) stop("this program's ggml cannot load plug-ins");
    const char *name = strrchr(self.dli_fname, '/');
    snprintf(path, sizeof path, "%.*slibggml-moekit.so",
             name ? (int)(name + 1 - self.dli_fname) : 0, self.dli_fname);

    /* If the host has brought no OpenMP, its own threads need the cores between moekit's calls. So
     * moekit's must soon sleep. OpenMP reads this as it loads, which is with the plug-in. */
    if (!dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD) && !getenv("OMP_WAIT_POLICY"))
        setenv("GOMP_SPINCOUNT", "1000", 0);

    if (!dlopen(path, RTLD_NOW)) stop(dlerror()); /* many hosts hide ggml's own message */
    if (!load(path)) stop(NULL);                  /* the plug-in has said why */
}

__attribute__((visibility("default"))) size_t ggml_backend_dev_count(void) {
    static size_t (*_Atomic real)(void);
    static atomic_flag loaded = ATOMIC_FLAG_INIT;
    const void *caller = __builtin_return_address(0);
    if (!real) real = find("ggml_backend_dev_count", caller);
    if (!real) stop("ggml's list of devices is nowhere in this program");
    /* A host that loads its own back ends does so only while it has none. If GGML_BACKEND_PATH
     * names a plug-in of moekit's too, this call may come from that one as it loads. */
    if (real() > 0 && !atomic_flag_test_and_set(&loaded) && !has_plugin())
        load_plugin(find("ggml_backend_load", caller));
    return real();
}

__attribute__((constructor)) static void refuse_a_ggml_without_devices(void) {
    if (dlsym(RTLD_NEXT, "ggml_backend_reg_get_count"))
        stop("this program's ggml cannot load plug-ins: it is from before 2025, or ik_llama.cpp's");
}
