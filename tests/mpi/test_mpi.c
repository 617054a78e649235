/* The API on any number of ranks. Each makes the same weights and a whole layer to compare with. A
 * failed check ends its rank, and the launcher then ends the rest. */
#include "variants.h"
#include <moekit/mpi.h>
#include <stdio.h>
#include <unistd.h>

static moekit_mpi *mpi;
static int rank, ranks;
static moekit_status status_before_init;

static const struct preset plain = {"", "", 256, 256, 7, 3, .shared_intermediate_size = 0};
static const struct preset with_shared = {"", "", 96, 32, 11, 4, 64, .shared_router = true};
static const struct preset two_experts = {"", "", 37, 19, 2, 2, 24, .limit = 1};

static moekit_layer *shard_of(const moekit_layer_spec *spec, moekit_options options) {
    moekit_layer *layer = NULL;
    OK(moekit_mpi_layer_create(mpi, spec, &options, &layer, &failure));
    return layer;
}

static moekit_options fast(void) { return options_with(MOEKIT_PRECISION_FAST, 1, NULL); }

static moekit_mpi_counters counters_now(void) {
    moekit_mpi_counters counters = moekit_default_mpi_counters();
    moekit_mpi_count(mpi, &counters);
    return counters;
}

static int64_t sum_over_ranks(int64_t value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    return value;
}

/* Different on each rank, and with one token that is not finite and one that bf16 cannot hold. */
static float *own_tokens(int64_t tokens, int64_t hidden) {
    uint64_t state = 100 + rank;
    float *x = TAKE(float, tokens *hidden);
    fill_random(&state, 1, x, tokens * hidden);
    if (tokens > 3) x[hidden] = rank % 2 ? -NAN : INFINITY;
    if (tokens > 3) x[2 * hidden] = 3.4e38F;
    return x;
}

static void check_forward(const moekit_layer *shard, const moekit_layer *whole, int64_t tokens) {
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(shard, &info);
    float *x = own_tokens(tokens, info.hidden);
    float *want = TAKE(float, tokens *info.hidden);
    OK(moekit_forward(whole, workspace, x, NULL, tokens, want, &failure));
    float *in_place = tokens ? x : NULL;
    OK(moekit_mpi_forward(mpi, shard, workspace, in_place, NULL, tokens, in_place, &failure));
    assert_memory_equal(x, want, tokens * info.hidden * sizeof *x);
}

static void check_spec(const moekit_layer_spec *spec, moekit_options options, int64_t tokens) {
    moekit_layer *shard = shard_of(spec, options);
    check_forward(shard, layer_of(spec, options), tokens);
    moekit_layer_free(shard);
}

static void check_precisions(const moekit_layer_spec *spec) {
    int64_t tokens = rank == 1 ? 0 : 5 + rank;
    for (int precision = 0; precision <= MOEKIT_PRECISION_FINE; precision++)
        check_spec(spec, options_with(precision, 1 + (rank == 0), NULL), tokens);
    check_spec(spec, options_with(MOEKIT_PRECISION_FAST, 1, moekit_isa_name(0)), tokens);
}

static void gives_the_bits_of_one_process(void **state) {
    check_precisions(&weights_of(&plain, "Q4_K")->spec);
    check_precisions(&weights_of(&with_shared, "Q8_0")->spec);
    check_precisions(&weights_of(&two_experts, "BF16")->spec);
}

static void experts_may_differ_in_format_and_bias(void **state) {
    struct preset_weights *weights = weights_of(&plain, "Q4_K");
    moekit_matrix *downs = weights->experts + 2 * plain.experts;
    weights->experts[1] = *matrix_of("Q8_0", plain.intermediate_size, plain.hidden);
    downs[2].bias =
        moekit_dense_matrix(MOEKIT_F32, 1, plain.hidden, random_floats(plain.hidden, 1)).weights;
    check_precisions(&weights->spec);
    weights->experts[5] = *matrix_of("F16", plain.intermediate_size, plain.hidden);
    check_spec(&weights->spec, fast(), 9);
}

static void optional_parts_give_the_bits_of_one_process(void **state) {
    struct variant v;
    for (int i = 0; variant_at(i, "Q8_0", (struct variant_sizes){96, 64, 32}, &v); i++)
        check_precisions(v.spec);
}

static void takes_a_callers_routing(void **state) {
    enum { TOKENS = 40, TOP_K = 6 };
    const moekit_layer_spec *spec = &weights_of(&with_shared, "Q4_0")->spec;
    const float *x = own_tokens(TOKENS, with_shared.hidden);
    const float *weights = random_floats(TOKENS * TOP_K, 1);
    int32_t ids[TOKENS * TOP_K];
    seed += rank;
    for (int i = 0; i < TOKENS * TOP_K; i++) /* with repeats, gaps and wholly empty tokens */
        ids[i] =
            i < 2 * TOP_K ? -1 : (int32_t)(mk_random_bits(&seed) % (with_shared.experts + 1)) - 1;
    float *got = TAKE(float, TOKENS *with_shared.hidden);
    float *want = TAKE(float, TOKENS *with_shared.hidden);
    for (int precision = 0; precision <= MOEKIT_PRECISION_REFERENCE; precision++) {
        moekit_layer *whole = layer_of(spec, options_with(precision, 1, NULL));
        moekit_layer *shard = shard_of(spec, options_with(precision, 1, NULL));
        for (int part = 0; part <= MOEKIT_SHARED_EXPERT; part++) {
            OK(moekit_experts(whole, workspace, part, x, TOKENS, ids, weights, TOP_K, want,
                              &failure));
            OK(moekit_mpi_experts(mpi, shard, workspace, part, x, TOKENS, ids, weights, TOP_K, got,
                                  &failure));
            assert_memory_equal(got, want, TOKENS * with_shared.hidden * sizeof *got);
        }
        moekit_layer_free(shard);
    }
}

static void long_calls_go_in_rounds_of_bounded_scratch(void **state) {
    const moekit_layer_spec *spec = &weights_of(&two_experts, "F32")->spec;
    moekit_layer *whole = layer_of(spec, fast());
    moekit_layer *shard = shard_of(spec, fast());
    check_forward(shard, whole, 1);
    moekit_mpi_counters before = counters_now();
    int64_t tokens = rank == 0 ? 9000 : rank == 1 ? 3 : 2500;
    check_forward(shard, whole, tokens);
    moekit_mpi_counters after = counters_now();
    assert_in_range(after.rounds - before.rounds, 5, 12);
    assert_int_equal(after.tokens - before.tokens, tokens);
    assert_in_range(after.scratch_bytes, 1, before.scratch_bytes + (1 << 16));
    moekit_layer_free(shard);
}

static void shards_cover_the_experts_once(void **state) {
    for (int64_t experts = 1; experts < 12; experts++) {
        int64_t first = 0;
        int64_t count = 0;
        moekit_mpi_shard(mpi, experts, &first, &count);
        assert_in_range(count, experts / ranks, mk_ceil_div(experts, ranks));
        assert_int_equal(sum_over_ranks(((1 << count) - 1) << first), (1 << experts) - 1);
    }
}

/* Rank 0 sends one token to all of the experts. */
static const char *best_isa(void) {
    int count = 1;
    while (moekit_isa_name(count)) count++;
    return moekit_isa_name(count - 1);
}

static void check_bytes(const char *format, moekit_precision precision, int64_t token_bytes,
                        int64_t expert_bytes) {
    enum { EXPERTS = 7, HIDDEN = 256, RECORD = 4 + 8 * EXPERTS };
    moekit_layer *shard =
        shard_of(&weights_of(&plain, format)->spec, options_with(precision, 1, NULL));
    const int32_t ids[EXPERTS] = {6, 5, 4, 3, 2, 1, 0};
    float *x = random_floats(HIDDEN, 1);
    moekit_mpi_counters before = counters_now();
    OK(moekit_mpi_experts(mpi, shard, workspace, MOEKIT_ALL_EXPERTS, x, rank == 0, ids, x, EXPERTS,
                          x, &failure));
    moekit_mpi_counters after = counters_now();
    int64_t first = 0;
    int64_t count = 0;
    moekit_mpi_shard(mpi, EXPERTS, &first, &count);
    int64_t sent = rank ? 0 : (ranks - 1) * (RECORD + token_bytes);
    int64_t returned = rank == 0 ? 0 : first == 0 ? 4 * HIDDEN : count * expert_bytes;
    assert_int_equal(after.remote_tokens - before.remote_tokens, rank > 0);
    assert_int_equal(after.token_bytes - before.token_bytes, sent);
    assert_int_equal(after.result_bytes - before.result_bytes, returned);
    assert_int_equal(after.bytes_sent - before.bytes_sent, sent + returned + 28 * (ranks - 1));
    moekit_layer_free(shard);
}

static void sends_a_token_once_and_in_its_smallest_form(void **state) {
    check_bytes("Q4_K", MOEKIT_PRECISION_FAST, 320, 1024);
    bool avx2 = !strcmp(best_isa(), "avx2"); /* which has forms of activations of its own */
    check_bytes("Q4_0", MOEKIT_PRECISION_FAST, avx2 ? 400 : 384, 1024);
    check_bytes("Q4_K", MOEKIT_PRECISION_FINE, avx2 ? 400 : 384, 1024);
    check_bytes("Q8_0", MOEKIT_PRECISION_FAST, avx2 ? 640 : 384, 1024);
    check_bytes("Q8_0", MOEKIT_PRECISION_F32, 1024, 1024);
    check_bytes("Q8_0", MOEKIT_PRECISION_BF16, 512, 512);
}

/* F32 experts in a file of this rank's own, in which other ranks' are not even written. */
struct filed {
    moekit_layer_spec spec, in_memory;
    char path[32];
    int64_t first, count;
};

enum { MATRIX_BYTES = 256 * 256 * 4, EXPERT_BYTES = 3 * MATRIX_BYTES };

static void write_own_experts(const struct filed *filed) {
    FILE *file = fopen(filed->path, "r+");
    assert_non_null(file);
    const moekit_matrix *projections[] = {filed->in_memory.gate, filed->in_memory.up,
                                          filed->in_memory.down};
    assert_int_equal(ftruncate(fileno(file), plain.experts * EXPERT_BYTES), 0);
    fseek(file, filed->first * EXPERT_BYTES, SEEK_SET);
    for (int64_t i = 3 * filed->first; i < 3 * (filed->first + filed->count); i++)
        assert_int_equal(fwrite(projections[i % 3][i / 3].weights.data, MATRIX_BYTES, 1, file), 1);
    fclose(file);
}

static struct filed *file_experts(void) {
    struct filed *filed = TAKE(struct filed, 1);
    *filed = (struct filed){.in_memory = weights_of(&plain, "F32")->spec, "/tmp/moekit-XXXXXX"};
    close(mkstemp(filed->path));
    moekit_mpi_shard(mpi, plain.experts, &filed->first, &filed->count);
    write_own_experts(filed);
    const uint8_t *address = take(plain.experts * EXPERT_BYTES);
    moekit_mapping *mapping = TAKE(moekit_mapping, 1);
    *mapping =
        (moekit_mapping){sizeof *mapping, filed->path, address, 0, plain.experts * EXPERT_BYTES};
    moekit_matrix *matrices = TAKE(moekit_matrix, 3 * plain.experts);
    for (int64_t i = 0; i < 3 * plain.experts; i++)
        matrices[i % 3 * plain.experts + i / 3] =
            moekit_dense_matrix(MOEKIT_F32, 256, 256, address + i * MATRIX_BYTES);
    filed->spec = filed->in_memory;
    filed->spec.gate = matrices;
    filed->spec.up = matrices + plain.experts;
    filed->spec.down = matrices + 2 * plain.experts;
    filed->spec.mappings = mapping;
    filed->spec.mapping_count = 1;
    return filed;
}

static moekit_layer *cached_shard(const struct filed *filed, int64_t memory) {
    moekit_options options = fast();
    moekit_cache_options sized = moekit_default_cache_options();
    sized.memory = memory;
    OK(moekit_mpi_cache_create(mpi, &sized, &options.cache, &failure));
    moekit_layer *shard = shard_of(&filed->spec, options);
    moekit_cache_free(options.cache);
    return shard;
}

static moekit_cache_counters cache_of(const moekit_layer *layer) {
    moekit_cache_counters counters = moekit_default_cache_counters();
    moekit_cache_count(moekit_layer_cache(layer), &counters);
    return counters;
}

static void each_rank_reads_and_counts_only_its_own(void **state) {
    const int32_t all[] = {0, 1, 2, 3, 4, 5, 6};
    const struct filed *filed = file_experts();
    moekit_layer *shard = cached_shard(filed, MOEKIT_UNLIMITED);
    unlink(filed->path);
    check_forward(shard, layer_of(&filed->in_memory, fast()), 60);
    OK(moekit_layer_prefetch(shard, all, MK_COUNT(all), &failure));
    OK(moekit_layer_pin(shard, all, MK_COUNT(all), &failure));
    OK(moekit_layer_load(shard, &failure));
    moekit_cache_counters counters = cache_of(shard);
    assert_int_equal(counters.misses, filed->count);
    assert_int_equal(counters.bytes_read, filed->count * EXPERT_BYTES);
    assert_int_equal(counters.expert_bytes, counters.resident_bytes);
    bool own[MK_COUNT(all)];
    bool anywhere[MK_COUNT(all)];
    OK(moekit_layer_resident(shard, own, &failure));
    OK(moekit_mpi_resident(mpi, shard, anywhere, &failure));
    for (int e = 0; e < MK_COUNT(all); e++) {
        assert_int_equal(own[e], e >= filed->first && e < filed->first + filed->count);
        assert_true(anywhere[e]);
    }
    moekit_layer_free(shard);
}

static void a_shrunken_file_fails_all_until_it_is_back(void **state) {
    const struct filed *filed = file_experts();
    moekit_layer *whole = layer_of(&filed->in_memory, fast());
    moekit_layer *shard = cached_shard(filed, EXPERT_BYTES * 3 / 2);
    check_forward(shard, whole, 60);
    assert_int_equal(cache_of(shard).evictions, filed->count - 1);
    int culprit = 1 % ranks;
    if (rank == culprit) assert_int_equal(truncate(filed->path, 0), 0);
    float *x = own_tokens(60, plain.hidden);
    moekit_status status = moekit_mpi_forward(mpi, shard, workspace, x, NULL, 60, x, &failure);
    char path[sizeof filed->path];
    memcpy(path, filed->path, sizeof path);
    MPI_Bcast(path, sizeof path, MPI_CHAR, culprit, MPI_COMM_WORLD);
    REFUSED(status, path);
    REFUSED(status, culprit ? "rank 1: " : "rank 0: ");
    write_own_experts(filed);
    unlink(filed->path);
    check_forward(shard, whole, 60);
    moekit_layer_free(shard);
}

static void ranks_divide_an_automatic_budget(void **state) {
    moekit_cache *caches[2] = {0};
    moekit_cache_counters counters[2];
    OK(moekit_cache_create(NULL, &caches[0], &failure));
    OK(moekit_mpi_cache_create(mpi, NULL, &caches[1], &failure));
    for (int i = 0; i < 2; i++) {
        counters[i] = moekit_default_cache_counters();
        moekit_cache_count(caches[i], &counters[i]);
        moekit_cache_free(caches[i]);
    }
    /* Free memory moves a little between the two. */
    assert_in_range(counters[1].budget * ranks, counters[0].budget * 2 / 3,
                    counters[0].budget * 3 / 2);
}

static void refused_by_last(moekit_status status, const char *phrase) {
    char text[128];
    snprintf(text, sizeof text, "rank %d: %s", ranks - 1, phrase);
    REFUSED(status, text);
    assert_int_equal(status, MOEKIT_ERR_ARGUMENT);
}

static void one_ranks_bad_argument_fails_all(void **state) {
    const moekit_layer_spec *spec = &weights_of(&two_experts, "F32")->spec;
    moekit_layer *whole = layer_of(spec, fast());
    moekit_layer *shard = shard_of(spec, fast());
    bool last = rank == ranks - 1;
    float *x = own_tokens(1, two_experts.hidden);
    refused_by_last(
        moekit_mpi_forward(mpi, shard, workspace, last ? NULL : x, NULL, 1, x, &failure),
        "x is NULL");
    refused_by_last(moekit_mpi_forward(mpi, shard, workspace, x, NULL, last ? -1 : 1, x, &failure),
                    "the number of tokens is -1");
    refused_by_last(
        moekit_mpi_forward(mpi, last ? NULL : shard, workspace, x, NULL, 1, x, &failure),
        "layer is NULL");
    refused_by_last(
        moekit_mpi_forward(mpi, last ? whole : shard, workspace, x, NULL, 1, x, &failure),
        "the layer was not made for these ranks");
    refused_by_last(moekit_mpi_experts(mpi, shard, workspace, MOEKIT_ALL_EXPERTS, x, 1,
                                       &(int32_t){last ? 2 : 0}, x, 1, x, &failure),
                    "token 0 asks for expert 2");
    refused_by_last(moekit_mpi_resident(mpi, shard, last ? NULL : (bool[2]){0}, &failure),
                    "resident is NULL");
    moekit_layer *layer = NULL;
    refused_by_last(moekit_mpi_layer_create(mpi, spec, NULL, last ? NULL : &layer, &failure),
                    "layer is NULL");
    assert_null(layer);
    moekit_mpi *second = NULL;
    refused_by_last(moekit_mpi_create(MPI_COMM_WORLD, last ? NULL : &second, &failure),
                    "mpi is NULL");
    assert_null(second);

    /* The others get its message even if it wants none. */
    moekit_status status = moekit_mpi_forward(mpi, shard, last ? NULL : workspace, x, NULL, 1, x,
                                              last ? NULL : &failure);
    assert_int_equal(status, MOEKIT_ERR_ARGUMENT);
    if (!last) refused_by_last(status, "workspace is NULL");
    check_forward(shard, whole, 5);
    moekit_layer_free(shard);
}

static void refuses_layer(const moekit_layer_spec *other_spec, moekit_options other_options,
                          const moekit_layer_spec *spec, const char *phrase) {
    bool last = rank == ranks - 1;
    moekit_options options = last ? other_options : fast();
    moekit_layer *layer = NULL;
    refused_by_last(
        moekit_mpi_layer_create(mpi, last ? other_spec : spec, &options, &layer, &failure), phrase);
    assert_null(layer);
}

static void ranks_must_agree(void **state) {
    const moekit_layer_spec *spec = &weights_of(&with_shared, "Q8_0")->spec;
    refuses_layer(spec, options_with(MOEKIT_PRECISION_BF16, 1, NULL), spec,
                  "its precision is bf16, but rank 0's is fast");
    if (moekit_isa_name(1))
        refuses_layer(spec, options_with(MOEKIT_PRECISION_FAST, 1, moekit_isa_name(0)), spec,
                      "its instruction set is portable");
    refuses_layer(&weights_of(&plain, "Q8_0")->spec, fast(), spec, "its layer's shape is 3 of 7");
    refuses_layer(&weights_of(&with_shared, "Q4_0")->spec, fast(), spec, "its experts' storage");
    moekit_layer_spec other = *spec;
    other.index = 4;
    refuses_layer(&other, fast(), spec, "its layer is number 4, but rank 0's is number 0");
    other = *spec;
    other.router = matrix_of("F32", with_shared.experts, with_shared.hidden);
    refuses_layer(&other, fast(), spec, "its router's checksum");

    bool last = rank == ranks - 1;
    moekit_layer *shards[] = {shard_of(spec, fast()), shard_of(spec, fast())};
    refused_by_last(moekit_mpi_forward(mpi, shards[last], workspace, NULL, NULL, 0, NULL, &failure),
                    "it was given another layer");
    refused_by_last(
        moekit_mpi_resident(mpi, shards[last], TAKE(bool, with_shared.experts), &failure),
        "it was given another layer");
    refused_by_last(moekit_mpi_experts(mpi, shards[0], workspace, MOEKIT_ALL_EXPERTS, NULL, 0, NULL,
                                       NULL, 2 + last, NULL, &failure),
                    "its number of slots is 3");
    for (int i = 0; i < 2; i++) moekit_layer_free(shards[i]);
}

static void a_shard_alone_refuses_other_ranks_experts(void **state) {
    moekit_layer *shard = shard_of(&weights_of(&two_experts, "F32")->spec, fast());
    float *x = own_tokens(2, two_experts.hidden);
    REFUSED(moekit_forward(shard, workspace, x, NULL, 1, x, &failure), "is on another rank");
    REFUSED(moekit_grouped_matmul(shard, workspace, MOEKIT_UP, x, (int64_t[]){0, 1, 2},
                                  TAKE(float, 2 * two_experts.intermediate_size), &failure),
            "is on another rank");
    moekit_layer_free(shard);
}

static void works_on_part_of_the_world(void **state) {
    moekit_mpi *world = mpi;
    MPI_Comm half;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    OK(moekit_mpi_create(half, &mpi, &failure));
    MPI_Comm_free(&half);
    check_spec(&weights_of(rank % 2 ? &plain : &with_shared, "Q8_0")->spec, fast(), 6);
    moekit_mpi_free(mpi);
    mpi = world;
}

static void refuses_what_mpi_would_abort_on(void **state) {
    moekit_mpi *second = NULL;
    assert_int_equal(status_before_init, MOEKIT_ERR_ARGUMENT);
    REFUSED(moekit_mpi_create(MPI_COMM_NULL, &second, &failure), "communicator is null");
    static const struct preset vast = {"", "", 1 << 18, 1, 1, 1, .shared_intermediate_size = 0};
    moekit_layer *shard = shard_of(&weights_of(&vast, "F32")->spec,
                                   options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL));
    REFUSED(moekit_mpi_experts(mpi, shard, workspace, MOEKIT_ALL_EXPERTS, NULL, 0, NULL, NULL,
                               MOEKIT_MAX_TOP_K, NULL, &failure),
            "MPI carries at most");
    moekit_layer_free(shard);
}

int main(int argc, char **argv) {
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    status_before_init = moekit_mpi_create(MPI_COMM_WORLD, &mpi, NULL);
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &(int){0});
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (rank && !freopen("/dev/null", "w", stdout)) return EXIT_FAILURE;
    if (moekit_mpi_create(MPI_COMM_WORLD, &mpi, NULL) != MOEKIT_OK) return EXIT_FAILURE;
    const struct CMUnitTest any_number[] = {
        TEST(gives_the_bits_of_one_process),
        TEST(experts_may_differ_in_format_and_bias),
        TEST(optional_parts_give_the_bits_of_one_process),
        TEST(takes_a_callers_routing),
        TEST(long_calls_go_in_rounds_of_bounded_scratch),
        TEST(shards_cover_the_experts_once),
        TEST(sends_a_token_once_and_in_its_smallest_form),
        TEST(each_rank_reads_and_counts_only_its_own),
        TEST(a_shrunken_file_fails_all_until_it_is_back),
        TEST(ranks_divide_an_automatic_budget),
        TEST(one_ranks_bad_argument_fails_all),
        TEST(works_on_part_of_the_world),
        TEST(refuses_what_mpi_would_abort_on),
    };
    const struct CMUnitTest several[] = {
        TEST(ranks_must_agree),
        TEST(a_shard_alone_refuses_other_ranks_experts),
    };
    int failed = cmocka_run_group_tests(any_number, NULL, NULL);
    if (ranks > 1) failed += cmocka_run_group_tests(several, NULL, NULL);
    moekit_mpi_free(mpi);
    MPI_Finalize();
    return failed;
}
