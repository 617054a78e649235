/* A layer in a cache: joining, leaving, and loading ahead of need. Expert ids have been checked,
 * and -1 is skipped. */
#ifndef MK_CACHE_TENANT_H
#define MK_CACHE_TENANT_H

#include "cache/cache.h"

/* `weights` has MK_PROJECTIONS matrices for each routed expert and then for the shared one. */
moekit_status mk_tenant_join(moekit_cache *cache, struct mk_weights *weights, int64_t experts,
                             int64_t index, struct mk_tenant **tenant, moekit_error *error);

/* Waits for the readers to let go of its matrices. */
void mk_tenant_leave(struct mk_tenant *tenant);

/* Fills in the call's layer. */
void mk_tenant_trace(const struct mk_tenant *tenant, struct mk_trace_call call);

/* Loads as many experts as fit without evicting any. */
moekit_status mk_tenant_fill(struct mk_tenant *tenant, moekit_error *error);

moekit_status mk_tenant_prefetch(struct mk_tenant *tenant, const int32_t *ids, int64_t count,
                                 moekit_error *error);
moekit_status mk_tenant_pin(struct mk_tenant *tenant, const int32_t *ids, int64_t count,
                            moekit_error *error);
moekit_status mk_tenant_unpin(struct mk_tenant *tenant, const int32_t *ids, int64_t count,
                              moekit_error *error);

#endif
