/* Runs each model in turn on fixed tokens, and appends its logits to a file.
 * usage: logits [OPTION...] OUTPUT MODEL... */
#include <getopt.h>
#include <llama.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* The older host lacks the successor of llama_batch. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

/* A prompt with logits, one without (its last layer has no tokens), and then single tokens. */
enum { PROMPT = 24, SILENT = 8, SINGLES = 8, ROWS = PROMPT + SINGLES, MAX_CONTEXTS = 8 };

static struct {
    const char *lora, *watch, *override, *on_cpu;
    int contexts, threads, batch_threads, gpu_layers, cache_kib, ubatch;
    bool no_mmap, mlock, drop_lora, verbose, polling_pool;
} options = {.contexts = 1, .threads = 2, .batch_threads = 2, .gpu_layers = 99, .ubatch = 64};

struct run {
    struct llama_context *context;
    int vocabulary;
    float *logits;
    pthread_t thread;
};

static void require(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "could not %s\n", what);
    exit(1);
}

static void print_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR || options.verbose) fputs(text, stderr);
}

/* Cuts the graph after each node of one kind, as llama-imatrix does, and prints its size. */
static bool watch(struct ggml_tensor *node, bool asking, void *unused) {
    (void)unused;
    if (asking)
        return !strcmp(options.watch, "all") || !strcmp(options.watch, ggml_op_name(node->op));
    if (node->op != GGML_OP_MUL_MAT_ID) return true;
    double squares = 0;
    for (int64_t i = 0; i < ggml_nelements(node); i++)
        squares += ((float *)node->data)[i] * ((float *)node->data)[i];
    printf("matmul %.9g\n", squares);
    return true;
}

/* Returns the end of what it wrote to `logits`, which may be NULL. */
static float *decode(const struct run *run, int first, int count, float *logits) {
    llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.pos[i] = first + i;
        batch.token[i] = (3 + 7 * batch.pos[i]) % run->vocabulary;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = (int8_t)(logits != NULL);
    }
    require(llama_decode(run->context, batch) == 0, "decode");
    for (int i = 0; logits && i < count; i++, logits += run->vocabulary)
        memcpy(logits, llama_get_logits_ith(run->context, i), run->vocabulary * sizeof(float));
    llama_batch_free(batch);
    return logits;
}

static void *decode_all(void *argument) {
    const struct run *run = argument;
    float *logits = decode(run, 0, PROMPT, run->logits);
    decode(run, PROMPT, SILENT, NULL);
    if (options.drop_lora) llama_set_adapters_lora(run->context, NULL, 0, NULL);
    for (int i = 0; i < SINGLES; i++) logits = decode(run, PROMPT + SILENT + i, 1, logits);
    return NULL;
}

static void print_status(const char *moment) {
#ifdef _WIN32
    return; /* it has no such file */
#endif
    FILE *status = fopen("/proc/self/status", "r");
    require(status, "read the process's status");
    for (char line[256]; fgets(line, sizeof line, status);)
        if (!strncmp(line, "Vm", 2) || !strncmp(line, "Threads", 7)) printf("%s.%s", moment, line);
    fclose(status);
}

static struct llama_model *load(const char *path) {
    struct llama_model_params parameters = llama_model_default_params();
#ifdef BEFORE_LOAD_MODE
    parameters.use_mmap = !options.no_mmap;
    parameters.use_mlock = options.mlock;
#else
    static const enum llama_load_mode modes[2][2] = {
        {LLAMA_LOAD_MODE_MMAP, LLAMA_LOAD_MODE_MMAP_MLOCK},
        {LLAMA_LOAD_MODE_NONE, LLAMA_LOAD_MODE_MLOCK}};
    parameters.load_mode = modes[options.no_mmap][options.mlock];
#endif
    static struct llama_model_tensor_buft_override overrides[2];
    if (options.override) {
        overrides[0].pattern = options.override;
        overrides[0].buft = ggml_backend_dev_buffer_type(ggml_backend_dev_by_name("moekit"));
        parameters.tensor_buft_overrides = overrides;
    } else if (options.on_cpu) {
        overrides[0].pattern = options.on_cpu;
        overrides[0].buft = ggml_backend_cpu_buffer_type();
        parameters.tensor_buft_overrides = overrides;
    }
    parameters.n_gpu_layers = options.gpu_layers;
    struct llama_model *model = llama_model_load_from_file(path, parameters);
    require(model, "load the model");
    return model;
}

static struct run prepare(struct llama_model *model, struct llama_adapter_lora *lora) {
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = parameters.n_batch = 64;
    parameters.n_ubatch = options.ubatch;
    parameters.n_threads = options.threads;
    parameters.n_threads_batch = options.batch_threads;
    /* Attention in f32, so that it does not magnify the last digits. */
    parameters.type_k = parameters.type_v = GGML_TYPE_F32;
    parameters.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (options.watch) parameters.cb_eval = watch;
#ifndef BEFORE_LOAD_MODE
    parameters.moe_cache_size = (size_t)options.cache_kib << 10;
    parameters.moe_cache_cpu_share = 0.5F;
#endif
    struct run run = {.context = llama_init_from_model(model, parameters),
                      .vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model))};
    run.logits = malloc(sizeof(float) * ROWS * run.vocabulary);
    require(run.context && run.logits, "make a context");
    if (lora) llama_set_adapters_lora(run.context, &lora, 1, &(float){1});
    return run;
}

/* Gives a context the pool of threads that --poll 100 makes. It is never freed. */
static void attach_polling_pool(struct llama_context *context) {
    struct ggml_threadpool *(*new_pool)(struct ggml_threadpool_params *) =
        ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("CPU"), "ggml_threadpool_new");
    struct ggml_threadpool_params parameters = ggml_threadpool_params_default(options.threads);
    parameters.poll = 100;
    llama_attach_threadpool(context, new_pool(&parameters), NULL);
}

/* The CPU time that the other threads use while this one sleeps. */
static void print_idle_seconds(void) {
    clock_t start = clock();
    nanosleep(&(struct timespec){.tv_nsec = 300000000}, NULL);
    printf("idle %f\n", (double)(clock() - start) / CLOCKS_PER_SEC);
}

static void run_model(const char *path, FILE *output) {
    struct llama_model *model = load(path);
    struct llama_adapter_lora *lora =
        options.lora ? llama_adapter_lora_init(model, options.lora) : NULL;
    require(lora || !options.lora, "load the adapter");
    struct run runs[MAX_CONTEXTS];
    int count = options.contexts;
    require(count >= 1 && count <= MAX_CONTEXTS, "make that many contexts");
    for (int i = 0; i < count; i++) runs[i] = prepare(model, lora);
    if (options.polling_pool) attach_polling_pool(runs[0].context);
    for (int i = 1; i < count; i++)
        require(!pthread_create(&runs[i].thread, NULL, decode_all, &runs[i]), "start a thread");
    decode_all(&runs[0]);
    for (int i = 1; i < count; i++) pthread_join(runs[i].thread, NULL);
    if (options.polling_pool) print_idle_seconds();
    print_status("running");
    for (int i = 0; i < count; i++) {
        fwrite(runs[i].logits, sizeof(float) * runs[i].vocabulary, ROWS, output);
        free(runs[i].logits);
        llama_free(runs[i].context);
    }
    llama_model_free(model);
    print_status("unloaded");
}

int main(int argc, char **argv) {
    static const struct option names[] = {{"lora", required_argument, NULL, 'l'},
                                          {"drop-lora", no_argument, NULL, 'd'},
                                          {"watch", required_argument, NULL, 'w'},
                                          {"contexts", required_argument, NULL, 'c'},
                                          {"threads", required_argument, NULL, 't'},
                                          {"batch-threads", required_argument, NULL, 'b'},
                                          {"no-mmap", no_argument, NULL, 'n'},
                                          {"mlock", no_argument, NULL, 'm'},
                                          {"override", required_argument, NULL, 'o'},
                                          {"on-cpu", required_argument, NULL, 'u'},
                                          {"gpu-layers", required_argument, NULL, 'g'},
                                          {"cache-kib", required_argument, NULL, 'k'},
                                          {"ubatch", required_argument, NULL, 'a'},
                                          {"verbose", no_argument, NULL, 'v'},
                                          {"polling-pool", no_argument, NULL, 'p'},
                                          {0}};
    for (int option; (option = getopt_long(argc, argv, "", names, NULL)) != -1;) {
        switch (option) {
        case 'l': options.lora = optarg; break;
        case 'd': options.drop_lora = true; break;
        case 'w': options.watch = optarg; break;
        case 'o': options.override = optarg; break;
        case 'c': options.contexts = (int)strtol(optarg, NULL, 10); break;
        case 't': options.threads = (int)strtol(optarg, NULL, 10); break;
        case 'b': options.batch_threads = (int)strtol(optarg, NULL, 10); break;
        case 'g': options.gpu_layers = (int)strtol(optarg, NULL, 10); break;
        case 'k': options.cache_kib = (int)strtol(optarg, NULL, 10); break;
        case 'a': options.ubatch = (int)strtol(optarg, NULL, 10); break;
        case 'u': options.on_cpu = optarg; break;
        case 'v': options.verbose = true; break;
        case 'p': options.polling_pool = true; break;
        case 'n': options.no_mmap = true; break;
        case 'm': options.mlock = true; break;
        default: return 2;
        }
    }
    require(argc - optind >= 2, "find OUTPUT and MODEL among the arguments");
    llama_log_set(print_errors, NULL);
    ggml_backend_load_all();
    llama_backend_init();
    if (options.verbose) puts(llama_print_system_info());
    print_status("started");
    FILE *output = fopen(argv[optind], "wb");
    require(output, "open the output");
    for (int i = optind + 1; i < argc; i++) run_model(argv[i], output);
    return fclose(output) != 0;
}
