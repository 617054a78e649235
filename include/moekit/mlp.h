/* A small trainable model: a softmax router over experts that are multilayer perceptrons.
 *
 * Calls that take a const model may run at once, each with a workspace and a tape of its own. On
 * one instruction set and precision, results have the same bits for any thread count. */
#ifndef MOEKIT_MLP_H
#define MOEKIT_MLP_H

#include <moekit/train.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MOEKIT_MLP_FORMAT_VERSION 1 /* of saved models */
#define MOEKIT_MLP_MAX_LAYERS 256   /* hidden ones */
#define MOEKIT_MLP_MAX_TENSORS 524288
#define MOEKIT_MLP_MAX_FLOATS 2147483647

/* An expert has `hidden_layers` + 1 blocks and then a linear layer with `output` outputs. A block
 * is a linear layer with `hidden` outputs, LayerNorm and exact GELU. Every linear layer has a
 * bias. */
typedef struct moekit_mlp_spec {
    size_t size;
    int64_t input, hidden, output;
    int64_t hidden_layers; /* may be 0 */
    int64_t experts;
    MOEKIT_RENAMED(int64_t, top_k, slots); /* experts per token */
    float epsilon;                         /* LayerNorm's; 0 means 1e-5 */
    bool renormalize;                      /* divide the chosen experts' scores by their sum */
    bool padding[3];
} moekit_mlp_spec;

static inline moekit_mlp_spec moekit_default_mlp_spec(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_mlp_spec);
}

typedef struct moekit_mlp moekit_mlp;

/* Draws weights and biases uniformly from within 1 / sqrt(fan-in) of zero, as PyTorch does. A seed
 * gives the same bits on every machine. `options` may be NULL, and must not ask for a device, a
 * cache or quantising. Every precision except reference computes in f32. */
MOEKIT_API moekit_status moekit_mlp_create(const moekit_mlp_spec *spec, int64_t seed,
                                           const moekit_options *options, moekit_mlp **mlp,
                                           moekit_error *error);

/* Reads all of a saved model. `path` is its folder, or a file in that. */
MOEKIT_API moekit_status moekit_mlp_open(const char *path, const moekit_options *options,
                                         moekit_mlp **mlp, moekit_error *error);

/* Writes config.json and model.safetensors, without AdamW's state. Whenever it fails or is killed,
 * the folder holds the old model or the new one, whole. It makes the folder, but not its parents.
 * It refuses parameters that are not finite, and a folder with another kind of checkpoint.
 *
 * To replace a model that has other sizes or settings, it swaps the whole folder. It refuses
 * that if the folder holds other files or is the working folder, or if the file system cannot
 * swap two names. On Windows, the folder is missing for a moment. Do not save different models
 * to one folder at the same time. A killed save can leave a file or folder named .moekit-*,
 * which is safe to delete. */
MOEKIT_API moekit_status moekit_mlp_save(const moekit_mlp *mlp, const char *folder,
                                         moekit_error *error);

MOEKIT_API void moekit_mlp_describe(const moekit_mlp *mlp, moekit_mlp_spec *spec);
MOEKIT_API void moekit_mlp_free(moekit_mlp *mlp);

/* Computes y [tokens, output] from x [tokens, input]. `gates` is NULL or [tokens, experts], and
 * gets the routing weights, with 0 for the experts that were not chosen. No two arrays may overlap.
 * A token's result does not depend on the other tokens of the call. */
MOEKIT_API moekit_status moekit_mlp_forward(const moekit_mlp *mlp, moekit_workspace *workspace,
                                            const float *x, int64_t tokens, float *y, float *gates,
                                            moekit_error *error);

/* Runs only the router. `ids` and `weights` are [tokens, top_k], best first. */
MOEKIT_API moekit_status moekit_mlp_route(const moekit_mlp *mlp, moekit_workspace *workspace,
                                          const float *x, int64_t tokens, int32_t *ids,
                                          float *weights, moekit_error *error);

/* What the backward pass needs from one forward pass: copies of the input, the routing and the
 * experts' outputs and activations. Each forward pass replaces the last, and allocates only if the
 * tape must grow. */
typedef struct moekit_mlp_tape moekit_mlp_tape;

/* With `recompute` the tape leaves out the activations, and the backward pass computes them again
 * with the same bits. */
MOEKIT_API moekit_status moekit_mlp_tape_create(bool recompute, moekit_mlp_tape **tape,
                                                moekit_error *error);

MOEKIT_API int64_t moekit_mlp_tape_bytes(const moekit_mlp_tape *tape);
MOEKIT_API void moekit_mlp_tape_free(moekit_mlp_tape *tape);

/* Gives the same bits as moekit_mlp_forward(), and fills the tape. After a failure the tape is
 * empty. */
MOEKIT_API moekit_status moekit_mlp_tape_forward(const moekit_mlp *mlp, moekit_workspace *workspace,
                                                 moekit_mlp_tape *tape, const float *x,
                                                 int64_t tokens, float *y, float *gates,
                                                 moekit_error *error);

/* Copies out how the taped pass routed, as moekit_balance_loss() and moekit_z_loss() take it:
 * `logits` [tokens, experts], and `ids` and `weights` [tokens, top_k]. Each may be NULL. */
MOEKIT_API moekit_status moekit_mlp_tape_routing(const moekit_mlp_tape *tape, int64_t tokens,
                                                 float *logits, int32_t *ids, float *weights,
                                                 moekit_error *error);

/* Takes dy [tokens, output], the gradient of the loss with respect to y. It ADDS to the parameters'
 * gradients, and writes dx [tokens, input] unless that is NULL. `dgates` and `dlogits` are NULL or
 * [tokens, experts], and hold the gradients from other terms of the loss. No two arrays may
 * overlap. The tape must come from this model, with no optimizer step since, and is only read.
 * After running out of memory the gradients are unspecified. */
MOEKIT_API moekit_status moekit_mlp_backward(moekit_mlp *mlp, moekit_workspace *workspace,
                                             const moekit_mlp_tape *tape, const float *dy,
                                             const float *dgates, const float *dlogits,
                                             int64_t tokens, float *dx, moekit_error *error);

MOEKIT_API void moekit_mlp_clear_gradients(moekit_mlp *mlp);

/* The arrays belong to the model, are contiguous, and are valid until it is freed. You may write to
 * them, but not to the values between a forward pass and its backward pass. */
typedef struct moekit_mlp_parameter {
    size_t size;
    char name[64];         /* as in a saved file, such as "experts.3.linear.0.weight" */
    int64_t rows, columns; /* a vector has 0 columns */
    int64_t count;         /* of floats */
    float *values, *gradient;
} moekit_mlp_parameter;

static inline moekit_mlp_parameter moekit_default_mlp_parameter(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_mlp_parameter);
}

MOEKIT_API int64_t moekit_mlp_parameter_count(const moekit_mlp *mlp);
MOEKIT_API moekit_status moekit_mlp_parameter_at(moekit_mlp *mlp, int64_t index,
                                                 moekit_mlp_parameter *parameter,
                                                 moekit_error *error);
MOEKIT_API moekit_status moekit_mlp_parameter_named(moekit_mlp *mlp, const char *name,
                                                    moekit_mlp_parameter *parameter,
                                                    moekit_error *error);

/* Unlike in other structs, a field of 0 does not stand for a default. The defaults are those of
 * torch.optim.AdamW. */
typedef struct moekit_adamw {
    size_t size;
    double learning_rate;
    double beta1, beta2;
    double epsilon;
    double weight_decay;
} moekit_adamw;

static inline moekit_adamw moekit_default_adamw(void) {
    moekit_adamw defaults = {sizeof defaults, 1e-3, 0.9, 0.999, 1e-8, 1e-2};
    return defaults;
}

/* One step of torch.optim.AdamW on every parameter, which also clears the gradients. NULL stands
 * for the defaults. If a gradient is not finite, it fails and changes nothing. */
MOEKIT_API moekit_status moekit_mlp_step(moekit_mlp *mlp, moekit_workspace *workspace,
                                         const moekit_adamw *adamw, moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
