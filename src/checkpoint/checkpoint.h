/* A checkpoint's open files, tensors and keys, with no meaning attached to any name. */
#ifndef MK_CHECKPOINT_CHECKPOINT_H
#define MK_CHECKPOINT_CHECKPOINT_H

#include "checkpoint/bounds.h"
#include "checkpoint/json.h"
#include "checkpoint/tensors.h"

enum mk_container { MK_GGUF, MK_SAFETENSORS };

/* Tensors point into this struct, so it must not be moved or copied. */
struct mk_checkpoint {
    enum mk_container container;
    json_object *keys;     /* config.json, or a GGUF file's keys as one flat object */
    json_object *stamps;   /* tensor name -> Colibri's name for its format, where files state one */
    json_object *metadata; /* if the caller makes this, it gets safetensors' first few strings */
    struct mk_checkpoint *adapter; /* that lies beside the weights, or NULL */
    const char *notice;            /* for moekit_model_notice(); a constant */
    struct mk_tensors tensors;
    int64_t file_count;
    struct mk_file files[MK_MAX_SHARDS];
};

/* Fills a zeroed checkpoint. Close it whether this succeeds or not. */
moekit_status mk_checkpoint_open(struct mk_checkpoint *checkpoint, const char *path,
                                 moekit_error *error);

/* Opens one more file. The GGUF and safetensors readers call this. */
moekit_status mk_checkpoint_add_file(struct mk_checkpoint *checkpoint, const char *path,
                                     const struct mk_file **file, moekit_error *error);

void mk_checkpoint_close(struct mk_checkpoint *checkpoint);

#endif
