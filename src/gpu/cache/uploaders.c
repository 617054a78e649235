#include "gpu/cache/uploaders.h"

#include "os/process.h"
#include <stdlib.h>

/* One core copies about 10 GB a second, and PCIe 4 carries 25. */
enum { UPLOADERS = 4 };

struct uploader {
    struct mk_uploaders *all;
    struct mk_lane lane;
    struct mk_buffer staging;
    pthread_t thread;
    bool started;
};

struct mk_uploaders {
    moekit_device *device;
    mk_transfer_ended *ended;
    pthread_mutex_t lock;
    pthread_cond_t work;
    struct {
        MK_LIST(mk_transfer);
    } queue;
    bool stopping;
    struct uploader each[UPLOADERS];
};

struct gathering {
    const struct mk_weights *weights;
    struct mk_slot_fill *fill;
};

static moekit_status gather(const struct mk_lease *lease, const void *context,
                            moekit_error *error) {
    (void)lease;
    (void)error;
    const struct gathering *g = context;
    g->fill->block_bytes = mk_gather_matrices(g->weights, MK_PROJECTIONS, g->fill->block);
    return MOEKIT_OK;
}

/* The lease loads the expert if it must, and holds it only until it has been copied. So a call that
 * needs room in the host's cache never waits for the bus. */
static moekit_status transfer_expert(const struct uploader *uploader, const struct mk_transfer *t,
                                     moekit_error *error) {
    struct mk_slot_fill fill = {{uploader->all->device, uploader->lane.stream},
                                t->view,
                                t->expert,
                                t->slot,
                                uploader->lane.pinned,
                                .staging = uploader->staging.array};
    struct mk_lease lease = mk_layer_lease(t->layer, 1);
    lease.demands = &(struct mk_demand){t->expert, 1};
    lease.count = 1;
    lease.arrivals = (int32_t[1]){0};
    lease.marks = (uint8_t[1]){0};
    lease.missing = (int32_t[MK_PROJECTIONS]){0};
    struct gathering gathering = {mk_expert_weights(t->layer, t->expert, 0), &fill};
    MK_TRY(mk_lease_run(&lease, 0, gather, &gathering, error));
    moekit_status status = t->layer->offloaded->backend->fill_slot(t->layer, &fill, error);
    /* What a failed fill has queued must not write to the slot once another expert has it. */
    if (status != MOEKIT_OK) moekit_device_wait(fill.on.device, fill.on.stream, NULL);
    return status;
}

/* Returns NULL once the uploaders are stopping. */
static struct mk_transfer *next_transfer(struct mk_uploaders *all) {
    pthread_mutex_lock(&all->lock);
    while (!all->queue.first && !all->stopping) pthread_cond_wait(&all->work, &all->lock);
    struct mk_transfer *transfer = all->queue.first;
    if (transfer) MK_LIST_REMOVE(&all->queue, transfer);
    pthread_mutex_unlock(&all->lock);
    return transfer;
}

static void *serve(void *context) {
    const struct uploader *uploader = context;
    for (struct mk_transfer *transfer = NULL; (transfer = next_transfer(uploader->all));) {
        moekit_error error;
        moekit_status status = transfer_expert(uploader, transfer, &error);
        if (status != MOEKIT_OK)
            mk_add_context(&error, "uploading expert %d of layer %" PRId64, transfer->expert,
                           transfer->layer->index);
        uploader->all->ended(transfer, status, &error);
    }
    return NULL;
}

static moekit_status start(struct uploader *uploader, struct mk_slot_sizes sizes,
                           moekit_error *error) {
    moekit_device *device = uploader->all->device;
    MK_TRY(device->driver->open_lane(device->state, sizes.block, &uploader->lane, error));
    if (sizes.staging)
        MK_TRY(mk_buffer_create(device, &uploader->staging, sizes.staging, "repacking an expert",
                                error));
    int fault = mk_start_background(&uploader->thread, 0, serve, uploader);
    uploader->started = !fault;
    if (!fault) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_MEMORY, "cannot start an uploader: %s", strerror(fault));
}

moekit_status mk_uploaders_start(moekit_device *device, struct mk_slot_sizes sizes,
                                 mk_transfer_ended *ended, struct mk_uploaders **uploaders,
                                 moekit_error *error) {
    struct mk_uploaders *all = malloc(sizeof *all);
    if (!all) return mk_fail_memory(error, "the uploaders");
    *all = (struct mk_uploaders){device, ended, PTHREAD_MUTEX_INITIALIZER,
                                 .work = PTHREAD_COND_INITIALIZER};
    moekit_status status = MOEKIT_OK;
    for (int i = 0; status == MOEKIT_OK && i < UPLOADERS; i++) {
        all->each[i].all = all;
        status = start(&all->each[i], sizes, error);
    }
    if (status == MOEKIT_OK) *uploaders = all;
    else mk_uploaders_stop(all);
    return status;
}

void mk_uploaders_queue(struct mk_uploaders *uploaders, struct mk_transfer *transfer) {
    pthread_mutex_lock(&uploaders->lock);
    MK_LIST_APPEND(&uploaders->queue, transfer);
    pthread_cond_signal(&uploaders->work);
    pthread_mutex_unlock(&uploaders->lock);
}

void mk_uploaders_stop(struct mk_uploaders *uploaders) {
    if (!uploaders) return;
    moekit_device *device = uploaders->device;
    pthread_mutex_lock(&uploaders->lock);
    uploaders->stopping = true;
    pthread_cond_broadcast(&uploaders->work);
    pthread_mutex_unlock(&uploaders->lock);
    for (struct uploader *each = uploaders->each; each < uploaders->each + UPLOADERS; each++) {
        if (each->started) pthread_join(each->thread, NULL);
        mk_buffer_free(device, &each->staging);
        if (each->lane.stream) device->driver->close_lane(device->state, &each->lane);
    }
    pthread_cond_destroy(&uploaders->work);
    pthread_mutex_destroy(&uploaders->lock);
    free(uploaders);
}
