/* AdamW, with the operations of torch.optim.AdamW in their order. */
#include "base/sized.h"
#include "mlp/pass.h"
#include "threads/parallel.h"

struct step {
    const moekit_mlp *mlp;
    float decay;               /* the factor that weight decay leaves */
    float new1, beta2, new2;   /* the weights in the moments' moving averages */
    float rate, root, epsilon; /* `rate` and `root` include the bias correction */
};

static void update(const void *context, struct mk_range range) {
    const struct step step = *(const struct step *)context;
    float *values = step.mlp->values;
    float *gradients = step.mlp->gradients;
    float *means = step.mlp->means;
    float *squares = step.mlp->squares;
#pragma omp simd
    for (int64_t i = range.begin; i < range.end; i++) {
        float gradient = gradients[i];
        means[i] += step.new1 * (gradient - means[i]);
        squares[i] = squares[i] * step.beta2 + step.new2 * gradient * gradient;
        float divisor = sqrtf(squares[i]) / step.root + step.epsilon;
        values[i] = values[i] * step.decay - step.rate * means[i] / divisor;
        gradients[i] = 0;
    }
}

static moekit_status check_setting(const char *name, double value, double least, double bound,
                                   moekit_error *error) {
    if (value >= least && value < bound) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s is %g, but must be at least %g and below %g",
                   name, value, least, bound);
}

static moekit_status read_settings(moekit_adamw *ours, const moekit_adamw *given,
                                   moekit_error *error) {
    *ours = moekit_default_adamw();
    if (given) MK_TRY(mk_sized_read(ours, sizeof *ours, given, "adamw", error));
    MK_TRY(check_setting("learning_rate", ours->learning_rate, 0, FLT_MAX, error));
    MK_TRY(check_setting("beta1", ours->beta1, 0, 1, error));
    MK_TRY(check_setting("beta2", ours->beta2, 0, 1, error));
    /* With an epsilon of 0, an expert that has had no token would get 0 / 0. */
    MK_TRY(check_setting("epsilon", ours->epsilon, FLT_MIN, FLT_MAX, error));
    return check_setting("weight_decay", ours->weight_decay, 0, FLT_MAX, error);
}

moekit_status moekit_mlp_step(moekit_mlp *mlp, moekit_workspace *workspace,
                              const moekit_adamw *adamw, moekit_error *error) {
    MK_REQUIRE(mlp, error);
    MK_REQUIRE(workspace, error);
    moekit_adamw settings;
    MK_TRY(read_settings(&settings, adamw, error));
    moekit_status status = mk_mlp_check_finite(&mlp->spec, mlp->gradients, error);
    if (status != MOEKIT_OK) mk_add_context(error, "the gradients");
    MK_TRY(status);
    double steps = (double)++mlp->steps;
    struct step step = {
        .mlp = mlp,
        .decay = (float)(1 - settings.learning_rate * settings.weight_decay),
        .new1 = (float)(1 - settings.beta1),
        .beta2 = (float)settings.beta2,
        .new2 = (float)(1 - settings.beta2),
        .rate = (float)(settings.learning_rate / (1 - pow(settings.beta1, steps))),
        .root = (float)sqrt(1 - pow(settings.beta2, steps)),
        .epsilon = (float)settings.epsilon,
    };
    int64_t floats = mk_mlp_floats(&mlp->spec);
    mk_parallel(mk_mlp_threads(mlp, workspace, floats), floats, update, &step);
    return MOEKIT_OK;
}
