#include "layer/engine.h"

#include "base/sized.h"
#include "base/threads.h"
#include "layer/reference.h"

moekit_status mk_engine_init(struct mk_engine *engine, const moekit_options *options,
                             moekit_error *error) {
    moekit_options given = moekit_default_options();
    if (options) MK_TRY(mk_sized_read(&given, sizeof given, options, "options", error));
    MK_TRY(mk_check_range("precision", given.precision, 0, MOEKIT_PRECISION_REFERENCE, error));
    MK_TRY(mk_check_range("quantize", given.quantize, 0, MOEKIT_QUANTIZE_INT4, error));
    MK_TRY(mk_check_range("the number of threads", given.threads, 0, MOEKIT_MAX_THREADS, error));
    engine->precision = given.precision;
    engine->quantize = given.quantize;
    engine->cache = given.cache;
    engine->threads = given.threads ? (int)given.threads : mk_default_threads();
    MK_TRY(mk_kernels_init(&engine->kernels, given.isa, &engine->isa, error));
    if (given.precision == MOEKIT_PRECISION_REFERENCE)
        engine->kernels.activate = mk_activate_reference;
    return MOEKIT_OK;
}
