#include "gpu/call.h"

#include "base/sized.h"
#include "experts/permute.h"
#include "experts/wrapper.h"
#include "residual/residual.h"
#include "routing/resident_rule.h"
#include "routing/router.h"

static moekit_status check_residual(const moekit_layer *layer, moekit_device_call *call,
                                    moekit_error *error) {
    const moekit_residual *residual = call->residual;
    if (!residual) {
        if (!call->carried.memory && !call->next_weight.memory) return MOEKIT_OK;
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "carried and next_weight need a residual");
    }
    if (call->x_format != MOEKIT_F32)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "a residual's streams must be F32");
    if (residual->settings.device != layer->settings.device)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the residual is not on the layer's device");
    MK_TRY(mk_check_equal("the layer's width", layer->info.hidden, "a stream's",
                          residual->info.hidden, error));
    MK_TRY(mk_check_carried(residual, call->carried.memory, error));
    MK_REQUIRE_IF(call->next_weight.memory ? call->tokens : 0, call->next_normed.memory, error);
    call->y = MK_NO_ARRAY;
    return MOEKIT_OK;
}

static moekit_status check_own_routing(const moekit_layer *layer, moekit_device_call *call,
                                       moekit_error *error) {
    if (call->rule || call->routing_stats)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "a call that is routed already takes no rule");
    MK_TRY(mk_check_range("the number of top_k slots", call->top_k, 0, MOEKIT_MAX_TOP_K, error));
    MK_REQUIRE_IF(call->tokens * call->top_k, call->ids.memory, error);
    MK_REQUIRE_IF(call->tokens * call->top_k, call->weights.memory, error);
    MK_REQUIRE_IF(call->residual ? 0 : call->tokens, call->y.memory, error);
    call->token_ids = MK_NO_ARRAY;
    if (!call->top_k) call->ids = call->weights = MK_NO_ARRAY;
    if (!call->on_host) return MOEKIT_OK;
    return mk_check_ids(mk_host_address(call->ids), call->tokens, call->top_k, layer->info.experts,
                        error);
}

static moekit_status check_routing(const moekit_layer *layer, moekit_device_call *call,
                                   moekit_error *error) {
    call->top_k = layer->info.top_k;
    if (call->tokens) MK_TRY(mk_check_router(layer, MK_ROUTED, error));
    if (!layer->routing.token_experts) call->token_ids = MK_NO_ARRAY;
    if (!call->on_host && call->token_ids.memory) return MOEKIT_OK;
    return mk_check_token_ids(&layer->routing, mk_host_address(call->token_ids), call->tokens,
                              error);
}

_Static_assert((int)MK_GPU_TYPE_F32 == MOEKIT_F32 && (int)MK_GPU_TYPE_F16 == MOEKIT_F16 &&
                   (int)MK_GPU_TYPE_BF16 == MOEKIT_BF16,
               "kernels read the formats of x and y as they are");

static moekit_status check_arrays(const moekit_device_call *call, moekit_error *error) {
    const moekit_device_array arrays[] = {call->x,           call->y,          call->token_ids,
                                          call->ids,         call->weights,    call->carried,
                                          call->next_weight, call->next_normed};
    const moekit_format formats[MK_COUNT(arrays)] = {call->x_format, call->y_format};
    for (int i = 0; i < MK_COUNT(arrays); i++) {
        if ((uint32_t)formats[i] > MOEKIT_BF16)
            return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                           "x_format and y_format must be F32, F16 or BF16");
        int bytes = (int)moekit_row_bytes(formats[i], 1);
        if (arrays[i].offset < 0 || (arrays[i].offset | (uintptr_t)arrays[i].memory) % bytes)
            return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                           "an array has a negative offset, or is not aligned to %d bytes", bytes);
    }
    return MOEKIT_OK;
}

moekit_status mk_call_read(const moekit_layer *layer, const moekit_device_call *given,
                           moekit_device_call *call, moekit_resident_rule *rule,
                           moekit_error *error) {
    MK_REQUIRE(layer, error);
    if (!layer->offloaded)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "this layer is not on a device");
    MK_TRY(mk_sized_read(call, sizeof *call, given, "the call", error));
    MK_TRY(mk_check_tokens(call->tokens, error));
    MK_TRY(mk_check_part(layer, call->part, error));
    MK_REQUIRE_IF(call->tokens, call->x.memory, error);
    MK_TRY(check_arrays(call, error));
    MK_TRY(check_residual(layer, call, error));
    if (!call->next_weight.memory) call->next_normed = MK_NO_ARRAY;
    if (call->part == MOEKIT_SHARED_EXPERT) {
        call->routed = true;
        call->top_k = 0;
    }
    *rule = (moekit_resident_rule){0};
    if (call->rule) MK_TRY(mk_resident_rule_read(rule, call->rule, error));
    return (call->routed ? check_own_routing : check_routing)(layer, call, error);
}
