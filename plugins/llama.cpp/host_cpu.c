#include "host_cpu.h"

#include "holding.h"

static struct {
    void *(*get_proc_address)(ggml_backend_reg_t, const char *);
    struct ggml_threadpool *(*new_pool)(struct ggml_threadpool_params *);
    void (*free_pool)(struct ggml_threadpool *);
    void (*set_pool)(ggml_backend_t, struct ggml_threadpool *);
    bool (*is_numa)(void);
} own;

static bool amx, own_threads;

/* What the context that is about to compute on this thread has told its CPU back end. */
static _Thread_local struct {
    ggml_backend_t backend;
    struct ggml_threadpool *pool;
} about_to_run;

static _Thread_local bool skipped_reading;

/* Without OpenMP, ggml's idle workers spin for milliseconds, on the cores that moekit needs. */
static struct ggml_threadpool *new_sleeping_pool(struct ggml_threadpool_params *parameters) {
    struct ggml_threadpool_params sleeping = *parameters;
    sleeping.poll = 0;
    return own.new_pool(&sleeping);
}

static void set_pool(ggml_backend_t backend, struct ggml_threadpool *pool) {
    about_to_run.backend = backend;
    about_to_run.pool = pool;
    own.set_pool(backend, pool);
}

/* The loader reads a whole file as it maps it, except on a NUMA machine. It asks only for that. */
static bool is_numa(void) {
    if (own.is_numa()) return true;
    struct trials trials = trials_so_far();
    return skipped_reading = will_stream(&trials);
}

bool host_skipped_reading(void) {
    bool skipped = skipped_reading;
    skipped_reading = false;
    return skipped;
}

static void *get_proc_address(ggml_backend_reg_t registry, const char *name) {
    void *function = own.get_proc_address(registry, name);
    if (!function) return NULL;
    if (strcmp(name, "ggml_backend_cpu_is_numa") == 0) return is_numa;
    if (own_threads && strcmp(name, "ggml_threadpool_new") == 0) return new_sleeping_pool;
    if (own_threads && strcmp(name, "ggml_backend_cpu_set_threadpool") == 0) return set_pool;
    return function;
}

static bool has_feature(ggml_backend_reg_t registry, const char *name) {
    struct ggml_backend_feature *(*get_features)(ggml_backend_reg_t) =
        own.get_proc_address(registry, "ggml_backend_get_features");
    const struct ggml_backend_feature *feature = get_features ? get_features(registry) : NULL;
    while (feature && feature->name && strcmp(feature->name, name) != 0) feature++;
    return feature && feature->name;
}

void host_cpu_attach(void) {
    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (!device) return;
    ggml_backend_reg_t registry = device->reg;
    own.get_proc_address = registry->iface.get_proc_address;
    own.new_pool = own.get_proc_address(registry, "ggml_threadpool_new");
    own.free_pool = own.get_proc_address(registry, "ggml_threadpool_free");
    own.set_pool = own.get_proc_address(registry, "ggml_backend_cpu_set_threadpool");
    own.is_numa = own.get_proc_address(registry, "ggml_backend_cpu_is_numa");
    amx = has_feature(registry, "AMX_INT8");
    own_threads = !has_feature(registry, "OPENMP") && own.new_pool && own.free_pool && own.set_pool;
    registry->iface.get_proc_address = get_proc_address;
}

bool host_has_amx(void) { return amx; }

bool cpu_backend_open(struct cpu_backend *cpu) {
    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (!device) return false;
    cpu->backend = ggml_backend_dev_init(device, NULL);
    cpu->set_threads = ggml_backend_reg_get_proc_address(device->reg, "ggml_backend_set_n_threads");
    return cpu->backend && cpu->set_threads;
}

void cpu_backend_close(struct cpu_backend *cpu) {
    ggml_backend_free(cpu->backend);
    if (cpu->pool) own.free_pool(cpu->pool);
}

/* Without OpenMP or a pool, ggml starts new threads for each part of a graph, and the plug-in cuts
 * the graph into many parts. So it lends a pool to a context that has none, as those of
 * llama-cpp-python do not. The context sets its own again before each graph. */
static void lend_pool(struct cpu_backend *cpu, int threads) {
    if (threads > cpu->pool_threads) {
        own.set_pool(cpu->backend, NULL);
        if (cpu->pool) own.free_pool(cpu->pool);
        struct ggml_threadpool_params parameters;
        ggml_threadpool_params_init(&parameters, threads);
        cpu->pool = new_sleeping_pool(&parameters);
        cpu->pool_threads = threads;
        own.set_pool(cpu->backend, cpu->pool);
    }
    own.set_pool(about_to_run.backend, cpu->pool);
}

void cpu_backend_set_threads(struct cpu_backend *cpu, int threads) {
    cpu->set_threads(cpu->backend, threads);
    if (about_to_run.backend && !about_to_run.pool) lend_pool(cpu, threads);
    about_to_run.backend = NULL;
}
