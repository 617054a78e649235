#ifndef MK_RESIDUAL_DESCRIPTION_H
#define MK_RESIDUAL_DESCRIPTION_H

#include "base/owner.h"
#include "layer/description.h"
#include <moekit/residual.h>

enum mk_residual_part {
    MK_RESIDUAL_DOWN,
    MK_RESIDUAL_INJECT,
    MK_RESIDUAL_UP,
    MK_RESIDUAL_MIX,
    MK_RESIDUAL_MATRICES, /* the parts from here on are vectors */
    MK_RESIDUAL_NORM = MK_RESIDUAL_MATRICES,
    MK_RESIDUAL_MIX_BASE,
    MK_RESIDUAL_MIX_SCALE,
    MK_RESIDUAL_PARTS
};

struct mk_residual_description {
    moekit_residual_spec spec; /* its matrix pointers are unused: see the sources below */
    struct mk_source parts[MK_RESIDUAL_PARTS];
};

/* Gives a part's rows and columns. Returns false if this kind of residual has no such part. */
bool mk_residual_shape(const moekit_residual_spec *spec, int64_t hidden, int64_t rank,
                       enum mk_residual_part part, int64_t shape[2]);

/* Takes over the reference `owner`, even on failure. */
moekit_status mk_residual_create(struct mk_residual_description *description, struct mk_owner owner,
                                 const moekit_options *options, moekit_residual **residual,
                                 moekit_error *error);

#endif
