/* Trains an MLP model to read handwritten digits, and saves it.
 *
 *     digits digits.csv FOLDER        `make digits` gets the data and runs this
 *
 * The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
 * Learning Repository, CC BY 4.0), as scikit-learn ships it: a line is 64 pixels from 0 to 16, then
 * the digit. Every fifth row is held out. Those inputs, and the model's outputs for them, are
 * saved beside it as x.npy and y.npy. */
#include <math.h>
#include <moekit/mlp.h>
#include <stdio.h>
#include <stdlib.h>

enum { PIXELS = 64, DIGITS = 10, EXPERTS = 4, TOP_K = 2 };
enum { MOST_ROWS = 8192, BATCH = 32, EPOCHS = 20, HELD_OUT_EVERY = 5 };

struct rows {
    int count;
    float x[MOST_ROWS][PIXELS];
    int digits[MOST_ROWS];
};

static moekit_error error;

static void check(moekit_status status) {
    if (status == MOEKIT_OK) return;
    fprintf(stderr, "digits: %s\n", error.message);
    exit(EXIT_FAILURE);
}

static void require(bool condition, const char *path, const char *complaint) {
    if (condition) return;
    fprintf(stderr, "digits: %s: %s\n", path, complaint);
    exit(EXIT_FAILURE);
}

/* False unless the line is a whole row. */
static bool add_row(struct rows *rows, char *line) {
    char *end = NULL;
    for (int i = 0; i < PIXELS; i++, line = end + 1) {
        float pixel = strtof(line, &end);
        if (end == line || *end != ',' || !(pixel >= 0 && pixel <= 16)) return false;
        rows->x[rows->count][i] = pixel / 16;
    }
    long digit = strtol(line, &end, 10);
    rows->digits[rows->count++] = (int)digit;
    return end > line && !end[strspn(end, " \r\n")] && digit >= 0 && digit < DIGITS;
}

static void read_data(const char *path, struct rows *training, struct rows *held_out) {
    FILE *file = fopen(path, "r");
    require(file, path, "cannot read it");
    char line[1024];
    for (int number = 1; fgets(line, sizeof line, file); number++) {
        struct rows *rows =
            (training->count + held_out->count + 1) % HELD_OUT_EVERY ? training : held_out;
        require(rows->count < MOST_ROWS, path, "too many rows");
        if (!line[strspn(line, " \r\n")] || add_row(rows, line)) continue;
        fprintf(stderr, "digits: %s: line %d is not 64 pixels and a digit\n", path, number);
        exit(EXIT_FAILURE);
    }
    fclose(file);
    require(training->count >= BATCH && held_out->count, path, "too few rows");
}

static int best_of(const float scores[DIGITS]) {
    int best = 0;
    for (int i = 1; i < DIGITS; i++) best = scores[i] > scores[best] ? i : best;
    return best;
}

/* One row's term of a batch's mean cross-entropy, and of its gradient. */
static float cross_entropy(const float y[DIGITS], int digit, float dy[DIGITS]) {
    float most = y[best_of(y)];
    float sum = 0;
    for (int i = 0; i < DIGITS; i++) sum += expf(y[i] - most);
    for (int i = 0; i < DIGITS; i++)
        dy[i] = (expf(y[i] - most) / sum - (float)(i == digit)) / BATCH;
    return (logf(sum) + most - y[digit]) / BATCH;
}

struct trainer {
    moekit_mlp *mlp;
    moekit_workspace *workspace;
    moekit_mlp_tape *tape;
    moekit_adamw adamw;
};

/* One step on the rows that `order` names. Returns their loss. */
static float learn(const struct trainer *trainer, const struct rows *rows, const int order[BATCH]) {
    float x[BATCH][PIXELS];
    float y[BATCH][DIGITS];
    float dy[BATCH][DIGITS];
    for (int i = 0; i < BATCH; i++) memcpy(x[i], rows->x[order[i]], sizeof x[i]);
    check(moekit_mlp_tape_forward(trainer->mlp, trainer->workspace, trainer->tape, *x, BATCH, *y,
                                  NULL, &error));
    float loss = 0;
    for (int i = 0; i < BATCH; i++) loss += cross_entropy(y[i], rows->digits[order[i]], dy[i]);

    /* These two keep all experts in use, and the router's logits small. */
    float logits[BATCH * EXPERTS];
    float dlogits[BATCH * EXPERTS] = {0};
    int32_t ids[BATCH * TOP_K];
    check(moekit_mlp_tape_routing(trainer->tape, BATCH, logits, ids, NULL, &error));
    check(
        moekit_balance_loss(logits, ids, NULL, BATCH, EXPERTS, TOP_K, 0.1F, NULL, dlogits, &error));
    check(moekit_z_loss(logits, NULL, BATCH, EXPERTS, 0.001F, NULL, dlogits, &error));

    check(moekit_mlp_backward(trainer->mlp, trainer->workspace, trainer->tape, *dy, NULL, dlogits,
                              BATCH, NULL, &error));
    check(moekit_mlp_step(trainer->mlp, trainer->workspace, &trainer->adamw, &error));
    return loss;
}

/* Returns the mean loss. */
static float run_epoch(const struct trainer *trainer, const struct rows *rows) {
    static uint64_t state;
    static int order[MOST_ROWS];
    for (int i = 0; i < rows->count; i++) {
        state = state * 6364136223846793005U + 1;
        int other = (int)((state >> 33) % (i + 1));
        order[i] = order[other];
        order[other] = i;
    }
    int batches = rows->count / BATCH;
    float loss = 0;
    for (int i = 0; i < batches; i++) loss += learn(trainer, rows, order + i * BATCH);
    return loss / (float)batches;
}

/* Prints the accuracy, and the fraction of the requests that went to each expert. */
static void evaluate(const struct trainer *trainer, const struct rows *rows, float y[][DIGITS]) {
    static float gates[MOST_ROWS][EXPERTS];
    check(moekit_mlp_forward(trainer->mlp, trainer->workspace, *rows->x, rows->count, *y, *gates,
                             &error));
    int right = 0;
    int uses[EXPERTS] = {0};
    for (int row = 0; row < rows->count; row++) {
        right += best_of(y[row]) == rows->digits[row];
        for (int e = 0; e < EXPERTS; e++) uses[e] += gates[row][e] > 0;
    }
    printf("held out %5.1f%% (%d of %d)  experts", 100.0 * right / rows->count, right, rows->count);
    for (int e = 0; e < EXPERTS; e++) printf(" %2.0f%%", 100.0 * uses[e] / TOP_K / rows->count);
    putchar('\n');
    fflush(stdout);
}

static void write_npy(const char *folder, const char *name, const float *values, int rows,
                      int columns) {
    static const char start[10] = "\x93NUMPY\1\0\x76"; /* version 1, and 118 bytes of text */
    char path[4096];
    char text[118];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    snprintf(text, sizeof text, "{'descr': '<f4', 'fortran_order': False, 'shape': (%d, %d), }",
             rows, columns);
    FILE *file = fopen(path, "wb");
    require(file, path, "cannot write it");
    fwrite(start, 1, sizeof start, file);
    fprintf(file, "%-117s\n", text);
    fwrite(values, sizeof *values * columns, rows, file);
    require(!ferror(file) && fclose(file) == 0, path, "cannot write it");
}

int main(int argc, char **argv) {
    static struct rows training;
    static struct rows held_out;
    static float y[MOST_ROWS][DIGITS];
    if (argc != 3) {
        fputs("usage: digits digits.csv FOLDER\n", stderr);
        return 2;
    }
    read_data(argv[1], &training, &held_out);

    moekit_mlp_spec spec = moekit_default_mlp_spec();
    spec.input = PIXELS;
    spec.hidden = 128;
    spec.hidden_layers = 2;
    spec.output = DIGITS;
    spec.experts = EXPERTS;
    spec.top_k = TOP_K;
    struct trainer trainer = {.adamw = moekit_default_adamw()};
    check(moekit_mlp_create(&spec, 1, NULL, &trainer.mlp, &error));
    check(moekit_workspace_create(&trainer.workspace, &error));
    check(moekit_mlp_tape_create(false, &trainer.tape, &error));

    for (int epoch = 0; epoch < EPOCHS; epoch++) {
        trainer.adamw.learning_rate = 0.002 * (EPOCHS - epoch) / EPOCHS;
        printf("epoch %2d  loss %.4f  ", epoch + 1, run_epoch(&trainer, &training));
        evaluate(&trainer, &held_out, y);
    }

    check(moekit_mlp_save(trainer.mlp, argv[2], &error));
    write_npy(argv[2], "x.npy", *held_out.x, held_out.count, PIXELS);
    write_npy(argv[2], "y.npy", *y, held_out.count, DIGITS);
    printf("saved in %s\n", argv[2]);

    moekit_mlp_tape_free(trainer.tape);
    moekit_workspace_free(trainer.workspace);
    moekit_mlp_free(trainer.mlp);
    return EXIT_SUCCESS;
}
