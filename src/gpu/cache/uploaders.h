/* The threads that fill a device cache's slots. Each copies an expert from the host's memory to a
 * pinned block, and uploads it from there on a stream of its own. With several of them, the bus is
 * busy with one block while the others are being copied. */
#ifndef MK_GPU_CACHE_UPLOADERS_H
#define MK_GPU_CACHE_UPLOADERS_H

#include "base/list.h"
#include "gpu/backend.h"

/* One expert on its way to a slot. */
struct mk_transfer {
    const moekit_layer *layer;
    struct mk_slot_view view;
    int32_t expert, slot;

    /* For the one who queued it. */
    struct mk_claim *claim; /* the call that waits for it; NULL in the background */
    bool running, filled;

    MK_LIST_LINKS(mk_transfer);
};

/* Runs on an uploader's thread, which does not touch the transfer afterwards. */
typedef void mk_transfer_ended(struct mk_transfer *transfer, moekit_status status,
                               const moekit_error *error);

struct mk_uploaders;

/* `sizes` are the largest of any layer that they will serve. */
moekit_status mk_uploaders_start(moekit_device *device, struct mk_slot_sizes sizes,
                                 mk_transfer_ended *ended, struct mk_uploaders **uploaders,
                                 moekit_error *error);

/* Transfers begin in the order in which they are queued. */
void mk_uploaders_queue(struct mk_uploaders *uploaders, struct mk_transfer *transfer);

/* Every transfer must have ended. `uploaders` may be NULL. */
void mk_uploaders_stop(struct mk_uploaders *uploaders);

#endif
