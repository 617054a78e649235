/* Uses the plug-in through ggml alone, in ways that llama.cpp's models do not: weights from memory,
 * written twice, read back, viewed, and asked for experts that do not exist. With no work for the
 * CPU back end, it can also see whose threads run. */
#include <dirent.h>
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { COLUMNS = 32, ROWS = 16, EXPERTS = 4, WEIGHTS = COLUMNS * ROWS * EXPERTS };

static ggml_backend_sched_t scheduler;
static struct ggml_tensor *stack;
static float values[WEIGHTS];

static void check(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "failed: %s\n", what);
    exit(1);
}

static struct ggml_context *new_context(void) {
    return ggml_init((struct ggml_init_params){.mem_size = 1 << 20, .no_alloc = true});
}

static void write_values(int first, int count, float frequency) {
    for (int i = first; i < first + count; i++) values[i] = sinf(frequency * (float)i);
    ggml_backend_tensor_set(stack, values + first, first * sizeof(float), count * sizeof(float));
}

/* Multiplies an expert by ones, picked by its id or as a view, and checks the sums of its rows. */
static enum ggml_status check_matmul(int32_t expert, bool by_view) {
    struct ggml_context *context = new_context();
    struct ggml_tensor *x = ggml_new_tensor_1d(context, GGML_TYPE_F32, COLUMNS);
    struct ggml_tensor *id = ggml_new_tensor_1d(context, GGML_TYPE_I32, 1), *y;
    ggml_set_input(x);
    ggml_set_input(id);
    if (by_view) {
        size_t offset = expert * stack->nb[2];
        y = ggml_mul_mat(context, ggml_view_2d(context, stack, COLUMNS, ROWS, stack->nb[1], offset),
                         x);
    } else {
        y = ggml_mul_mat_id(context, stack, x, id);
    }
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, y);
    ggml_backend_sched_reset(scheduler);
    check(ggml_backend_sched_alloc_graph(scheduler, graph), "allocating the graph");
    for (int i = 0; i < COLUMNS; i++) ((float *)x->data)[i] = 1;
    if (!by_view) ggml_backend_tensor_set(id, &expert, 0, sizeof expert);

    enum ggml_status status = ggml_backend_sched_graph_compute(scheduler, graph);
    for (int row = 0; status == GGML_STATUS_SUCCESS && row < ROWS; row++) {
        float sum = 0;
        for (int i = 0; expert >= 0 && i < COLUMNS; i++)
            sum += values[(expert * ROWS + row) * COLUMNS + i];
        check(fabsf(((float *)y->data)[row] - sum) < 1e-4F, "a row's matmul");
    }
    ggml_free(context);
    return status;
}

static int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    check(tasks, "listing threads");
    int count = 0;
    for (struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
    closedir(tasks);
    return count;
}

/* The matrix is packed with the first count, and must follow the later ones too. */
static void check_threads(ggml_backend_dev_t device, ggml_backend_t backend) {
    ggml_backend_set_n_threads_t set_threads =
        (ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(
            ggml_backend_dev_backend_reg(device), "ggml_backend_set_n_threads");
    struct ggml_context *model = new_context(), *context = new_context();
    struct ggml_tensor *matrix = ggml_new_tensor_2d(model, GGML_TYPE_Q8_0, COLUMNS, 256);
    ggml_set_name(matrix, "output.weight");
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(
        graph, ggml_mul_mat(context, matrix, ggml_new_tensor_1d(context, GGML_TYPE_F32, COLUMNS)));
    ggml_backend_buffer_t buffers[] = {
        ggml_backend_alloc_ctx_tensors_from_buft(model, ggml_backend_dev_buffer_type(device)),
        ggml_backend_alloc_ctx_tensors(context, backend)};
    for (int i = 0; i < 2; i++) ggml_backend_buffer_clear(buffers[i], 0);
    int others = count_threads() - 1;
    for (int threads = 1; threads <= 3; threads++) {
        set_threads(backend, threads);
        check(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS, "a dense matmul");
        check(count_threads() == others + threads, "following the host's thread count");
    }
    for (int i = 0; i < 2; i++) ggml_backend_buffer_free(buffers[i]);
    ggml_free(context);
    ggml_free(model);
}

int main(void) {
    ggml_backend_load_all();
    ggml_backend_dev_t device = ggml_backend_dev_by_name("moekit");
    check(device, "loading the plug-in");
    ggml_backend_t backends[] = {ggml_backend_dev_init(device, NULL),
                                 ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL)};
    check_threads(device, backends[0]);
    scheduler = ggml_backend_sched_new(backends, NULL, 2, GGML_DEFAULT_GRAPH_SIZE, false, true);
    struct ggml_context *model = new_context();
    stack = ggml_new_tensor_3d(model, GGML_TYPE_F32, COLUMNS, ROWS, EXPERTS);
    ggml_set_name(stack, "blk.0.ffn_up_exps.weight");
    ggml_backend_buffer_t buffer =
        ggml_backend_alloc_ctx_tensors_from_buft(model, ggml_backend_dev_buffer_type(device));
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    write_values(0, WEIGHTS, 1);
    check(check_matmul(2, false) == GGML_STATUS_SUCCESS, "weights from memory");
    write_values(WEIGHTS / 2, COLUMNS, 2);
    check(check_matmul(2, false) == GGML_STATUS_SUCCESS, "weights changed after packing");
    check(check_matmul(3, true) == GGML_STATUS_SUCCESS, "a view, which the CPU gets a copy of");
    check(check_matmul(-1, false) == GGML_STATUS_SUCCESS, "an empty slot");
    check(check_matmul(EXPERTS, false) == GGML_STATUS_FAILED, "an id past the experts");
    ggml_backend_buffer_clear(buffer, 0);
    memset(values, 0, sizeof values);
    check(check_matmul(1, false) == GGML_STATUS_SUCCESS, "cleared weights, after a failure");

    ggml_backend_sched_free(scheduler);
    ggml_backend_buffer_free(buffer);
    ggml_free(model);
    for (int i = 0; i < 2; i++) ggml_backend_free(backends[i]);
    return 0;
}
