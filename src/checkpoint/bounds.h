/* The limits of the checkpoint readers. Each is far above any real model. A stated size or count
 * is checked before anything is allocated for it. Each shard keeps a file descriptor open.
 *
 * Besides these and the limits in moekit/base.h, a GGUF tensor has at most 4 dimensions, GGUF
 * keys cannot hold arrays of arrays, and a config has at most 16 different values of
 * `group_size`. A .npy file has at most 32 dimensions, and a header of 65,535 bytes. */
#ifndef MK_CHECKPOINT_BOUNDS_H
#define MK_CHECKPOINT_BOUNDS_H

enum {
    MK_MAX_HEADER_BYTES = 256 << 20, /* of one GGUF or safetensors file, or of an index */
    MK_MAX_SHARDS = 4096,
    MK_MAX_TENSORS = 1 << 21,
    MK_MAX_NAME_BYTES = 255, /* of a tensor or a GGUF key */
    MK_MAX_NDIM = 16,
    MK_MAX_LAYERS = 4096,
    MK_MAX_GGUF_KEYS = 65536,
    MK_MAX_CONFIG_BYTES = 32 << 20,
    MK_MAX_NESTING = 32,
    /* json-c takes some 800 bytes for an empty object, so limiting a text's length does not limit
     * its memory enough. */
    MK_MAX_CONFIG_OBJECTS = 1 << 17,
    MK_MAX_CONFIG_VALUES = 1 << 20,
    /* For one entry of a header or an index, unless it is a string. */
    MK_MAX_ENTRY_BYTES = 256 << 10,
};

#endif
