/* A cache under failing reads and many threads. The linker routes the library's reads and
 * unmappings through this file. Layers run on one thread each, since ThreadSanitizer cannot see
 * into GCC's OpenMP. */
#include "cache/cache.h"
#include "disk_model.h"
#include "os/system.h"
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>
#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

enum fault { NONE, IO_ERROR, END_OF_FILE, PARTIAL, INTERRUPTED, NO_DIRECT_READS };

static _Atomic enum fault fault;
static _Atomic int64_t reads, direct_reads, first_faulty_read, faulty_reads;

static moekit_cache *_Atomic watched;
static _Atomic int64_t unmappings, unmappings_under_lock;

/* Any other thread releases the lock soon, so a timeout means that this one holds it. */
static void note_unmapping(void) {
    moekit_cache *cache = watched;
    if (!cache || unmappings_under_lock) return;
    unmappings++;
    struct timespec deadline = {.tv_sec = time(NULL) + 20};
    if (pthread_mutex_timedlock(&cache->lock, &deadline) == 0) pthread_mutex_unlock(&cache->lock);
    else unmappings_under_lock++;
}

// NOLINTBEGIN(bugprone-reserved-identifier)
__typeof__(mk_read_at) __real_mk_read_at, __real_mk_read_direct_at;
__typeof__(mk_pages_free) __real_mk_pages_free;
__typeof__(mk_pages_resize) __real_mk_pages_resize;

static int64_t read_faultily(bool direct, int descriptor, int64_t offset, int64_t bytes,
                             void *out) {
    int64_t number = reads++ - first_faulty_read;
    direct_reads += direct;
    enum fault now = number >= 0 && number < faulty_reads ? fault : NONE;
    if (now == END_OF_FILE) return 0;
    if (now == PARTIAL) bytes = direct ? 512 : (bytes + 1) / 2;
    errno = now == IO_ERROR ? EIO : EINTR;
    bool fails =
        now == IO_ERROR || (now == INTERRUPTED && number % 2) || (now == NO_DIRECT_READS && direct);
    if (fails) return direct ? 0 : -1;
    return (direct ? __real_mk_read_direct_at : __real_mk_read_at)(descriptor, offset, bytes, out);
}

int64_t __wrap_mk_read_at(int descriptor, int64_t offset, int64_t bytes, void *out) {
    return read_faultily(false, descriptor, offset, bytes, out);
}

int64_t __wrap_mk_read_direct_at(int descriptor, int64_t offset, int64_t bytes, void *out) {
    return read_faultily(true, descriptor, offset, bytes, out);
}

void __wrap_mk_pages_free(struct mk_pages *pages) {
    if (pages->data) note_unmapping();
    __real_mk_pages_free(pages);
}

moekit_status __wrap_mk_pages_resize(struct mk_pages *pages, int64_t bytes, moekit_error *error) {
    if (pages->data && pages->bytes != bytes) note_unmapping();
    return __real_mk_pages_resize(pages, bytes, error);
}
// NOLINTEND(bugprone-reserved-identifier)

static void inject(enum fault kind, int64_t first, int64_t count) {
    first_faulty_read = reads + first;
    faulty_reads = count;
    fault = kind;
}

static moekit_status forward(const moekit_layer *layer, int64_t tokens) {
    float *x = random_floats(tokens * DISK_HIDDEN, 1);
    return moekit_forward(layer, workspace, x, NULL, tokens, x, &failure);
}

static void a_failed_read_is_an_error_and_the_layer_recovers(void **state) {
    struct disk_model *model = disk_model_of(true, MOEKIT_PRECISION_FAST);
    const int64_t budgets[] = {buffer_bytes(model), 4 * buffer_bytes(model), MOEKIT_UNLIMITED};
    for (int b = 0; b < MK_COUNT(budgets); b++)
        for (int first = 0; first < 3 * DISK_EXPERTS; first += 5) {
            const moekit_layer *layer = cached_layer(model, 2, cache_of(budgets[b]), 1);
            inject(first % 2 ? IO_ERROR : END_OF_FILE, first, INT32_MAX);
            REFUSED(forward(layer, 60), first % 2 ? "Input/output error" : "truncated");
            assert_non_null(strstr(failure.message, model->path));
            assert_non_null(strstr(failure.message, "of layer 2"));
            inject(NONE, 0, 0);
            check_bits(model, 2, layer, 60);
        }
}

static void reads_that_only_stumble_give_the_same_bits(void **state) {
    struct disk_model *model = disk_model_of(true, MOEKIT_PRECISION_FAST);
    for (enum fault kind = PARTIAL; kind <= NO_DIRECT_READS; kind++) {
        inject(kind, 0, INT32_MAX);
        check_bits(model, 0, cached_layer(model, 0, cache_of(2 * buffer_bytes(model)), 1), 60);
        check_bits(model, 0, cached_layer(model, 0, cache_of(MOEKIT_UNLIMITED), 1), 60);
    }
    inject(NONE, 0, 0);
}

static void only_a_cache_that_is_too_small_reads_directly(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    direct_reads = 0;
    check_bits(model, 0, cached_layer(model, 0, cache_of(DISK_EXPERTS * buffer_bytes(model)), 1),
               60);
    assert_int_equal(direct_reads, 0);
    reads = 0;
    check_bits(model, 0, cached_layer(model, 0, cache_of(4 * buffer_bytes(model)), 1), 60);
    assert_int_equal(direct_reads, 3 * DISK_EXPERTS);
    assert_int_equal(reads, direct_reads);
}

static void a_file_that_shrinks_is_an_error_until_it_is_whole(void **state) {
    struct disk_model *model = disk_model_of(true, MOEKIT_PRECISION_FAST);
    int last = DISK_LAYERS - 1;
    moekit_cache *cache = cache_of(3 * buffer_bytes(model));
    const moekit_layer *layer = cached_layer(model, last, cache, 1);
    const int64_t lengths[] = {model->mapping.bytes - 1, model->mapping.bytes - 5000, 0};
    for (int i = 0; i < MK_COUNT(lengths); i++) {
        assert_true(mk_set_length(model->descriptor, lengths[i]));
        REFUSED(forward(layer, 60), "truncated");
    }
    REFUSED(moekit_layer_pin(cached_layer(model, 0, NULL, 1), &(int32_t){0}, 1, &failure), "end");
    OK(moekit_layer_prefetch(layer, &(int32_t){1}, 1, &failure));
    REFUSED(moekit_layer_pin(layer, &(int32_t){1}, 1, &failure), "truncated");
    assert_int_equal(counters_in(cache).pinned_bytes, 0);
    assert_true(mk_write_at(model->descriptor, 0, model->mapping.bytes, model->contents));
    check_bits(model, last, layer, 60);
}

static void nothing_is_unmapped_under_the_lock(void **state) {
    struct disk_model *model = disk_model_of(true, MOEKIT_PRECISION_FAST);
    moekit_options options = options_with(MOEKIT_PRECISION_FAST, 1, NULL);
    watched = options.cache = cache_of(3 * buffer_bytes(model));
    moekit_layer *layer = NULL;
    OK(moekit_layer_create(&model->specs[0], &options, &layer, &failure));
    check_bits(model, 0, layer, 60); /* evicts experts for others of another size */
    inject(IO_ERROR, 9, INT32_MAX);
    REFUSED(forward(layer, 60), "Input/output error");
    inject(NONE, 0, 0);
    OK(moekit_layer_load(layer, &failure));
    moekit_layer_free(layer);
    watched = NULL;
    assert_true(unmappings > 3);
    assert_int_equal(unmappings_under_lock, 0);
}

enum { CALLERS = 5, ROUNDS = 80, TOKENS = 6 };

struct caller {
    const struct disk_model *model;
    const moekit_layer *const *layers;
    moekit_cache *cache;
    const float *x;
    uint64_t random;
    int64_t wrong, refused, right;
};

/* A layer that comes and goes while its experts are on their way. */
static void visit(const struct caller *caller, int index, const int32_t *ids) {
    moekit_options options = options_with(MOEKIT_PRECISION_FAST, 1, NULL);
    options.cache = caller->cache;
    moekit_layer *layer = NULL;
    if (moekit_layer_create(&caller->model->specs[index], &options, &layer, NULL) == MOEKIT_OK)
        moekit_layer_prefetch(layer, ids, 2, NULL);
    moekit_layer_free(layer);
}

static void do_something_else(const struct caller *caller, int index, uint64_t bits) {
    const moekit_layer *layer = caller->layers[index];
    const int32_t ids[] = {(int32_t)(bits % DISK_EXPERTS), (int32_t)((bits >> 8) % DISK_EXPERTS)};
    bool resident[DISK_EXPERTS];
    switch (bits >> 16 & 15) {
    case 0: visit(caller, index, ids); break;
    case 1: moekit_layer_load(layer, NULL); break;
    case 2: moekit_layer_resident(layer, resident, NULL); break;
    case 3: moekit_cache_save(caller->cache, NULL); break;
    case 4:
        moekit_layer_pin(layer, ids, 2, NULL);
        moekit_layer_unpin(layer, ids, 2, NULL);
        break;
    default: moekit_layer_prefetch(layer, ids, (int64_t)(bits >> 20 & 1) * 2, NULL);
    }
}

static void *call_at_random(void *context) {
    struct caller *caller = context;
    moekit_workspace *own = NULL;
    moekit_workspace_create(&own, NULL);
    for (int round = 0; round < ROUNDS; round++) {
        int index = (int)(mk_random_bits(&caller->random) % DISK_LAYERS);
        do_something_else(caller, index, mk_random_bits(&caller->random));
        int64_t tokens = 1 + (int64_t)(mk_random_bits(&caller->random) % TOKENS);
        const float *x = caller->x + round * DISK_HIDDEN;
        uint32_t got[TOKENS * DISK_HIDDEN];
        uint32_t want[TOKENS * DISK_HIDDEN];
        moekit_forward(caller->model->in_memory[index], own, x, NULL, tokens, (float *)want, NULL);
        moekit_status status =
            moekit_forward(caller->layers[index], own, x, NULL, tokens, (float *)got, NULL);
        bool same = status == MOEKIT_OK && !memcmp(got, want, tokens * DISK_HIDDEN * sizeof *got);
        ++*(same ? &caller->right : status == MOEKIT_ERR_IO ? &caller->refused : &caller->wrong);
    }
    moekit_workspace_free(own);
    return NULL;
}

static void threads_share_a_cache(void **state) {
    struct disk_model *model = disk_model_of(true, MOEKIT_PRECISION_FAST);
    const int64_t slots[] = {1, 3, 12};
    for (int b = 0; b < MK_COUNT(slots); b++) {
        moekit_cache *cache = cache_with((moekit_cache_options){
            .memory = slots[b] * buffer_bytes(model), .readers = 3, .trace = "/dev/null"});
        const moekit_layer *layers[DISK_LAYERS];
        for (int i = 0; i < DISK_LAYERS; i++)
            layers[i] = cached_layer(model, i, cache, b == 2 ? 2 : 1);
        const float *x = random_floats((ROUNDS + TOKENS) * DISK_HIDDEN, 1);
        struct caller callers[CALLERS];
        pthread_t threads[CALLERS];
        inject(IO_ERROR, 500, 40);
        for (int i = 0; i < CALLERS; i++) {
            callers[i] = (struct caller){model, layers, cache, x, .random = mk_random_bits(&seed)};
            assert_int_equal(pthread_create(&threads[i], NULL, call_at_random, &callers[i]), 0);
        }
        for (int i = 0; i < CALLERS; i++) pthread_join(threads[i], NULL);
        inject(NONE, 0, 0);
        int64_t refused = 0;
        for (int i = 0; i < CALLERS; i++) {
            assert_int_equal(callers[i].wrong, 0);
            assert_true(callers[i].right > ROUNDS / 2);
            refused += callers[i].refused;
        }
        assert_true(refused > 0);
        assert_int_equal(counters_in(cache).pinned_bytes, 0);
        assert_true(counters_in(cache).resident_bytes <= counters_in(cache).budget);
    }
}

static void a_forked_child_is_refused_and_does_not_hang(void **state) {
#ifdef _WIN32
    skip();
#else
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    const moekit_layer *layer = cached_layer(model, 0, cache_of(buffer_bytes(model)), 1);
    float *x = random_floats(DISK_HIDDEN, 1);
    OK(moekit_forward(layer, workspace, x, NULL, 1, x, &failure));
    pid_t child = fork();
    if (child == 0) _exit(moekit_forward(layer, workspace, x, NULL, 1, x, NULL));
    int ending = 0;
    assert_int_equal(waitpid(child, &ending, 0), child);
    assert_int_equal(WEXITSTATUS(ending), MOEKIT_ERR_UNSUPPORTED);
#endif
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_failed_read_is_an_error_and_the_layer_recovers),
        TEST(reads_that_only_stumble_give_the_same_bits),
        TEST(only_a_cache_that_is_too_small_reads_directly),
        TEST(a_file_that_shrinks_is_an_error_until_it_is_whole),
        TEST(nothing_is_unmapped_under_the_lock),
        TEST(threads_share_a_cache),
        TEST(a_forked_child_is_refused_and_does_not_hang),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
