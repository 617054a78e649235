#include "base/sized.h"

#include "base/numbers.h"

enum { LARGEST_STRUCT = 4096 };

moekit_status mk_sized_read(void *ours, size_t size, const void *theirs, const char *name,
                            moekit_error *error) {
    if (!theirs) return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s is NULL", name);
    size_t their_size = mk_load_u64(theirs);
    if (their_size < sizeof(size_t) || their_size > LARGEST_STRUCT || their_size % sizeof(size_t))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "%s has a size of %zu: start from its moekit_default_*() call", name,
                       their_size);
    for (size_t i = size; i < their_size; i++)
        if (((const uint8_t *)theirs)[i])
            return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                           "%s sets a field that moekit " MK_VERSION " does not know", name);
    memset(ours, 0, size);
    memcpy(ours, theirs, their_size < size ? their_size : size);
    memcpy(ours, &size, sizeof size);
    return MOEKIT_OK;
}

void mk_sized_write(void *theirs, const void *ours, size_t size) {
    size_t their_size = mk_load_u64(theirs);
    size_t common = their_size < size ? their_size : size;
    if (common > sizeof(size_t))
        memcpy((size_t *)theirs + 1, (const size_t *)ours + 1, common - sizeof(size_t));
}

void mk_sized_fill(void *theirs, const void *ours, size_t size, size_t first_size) {
    if (mk_load_u64(theirs) == 0) memcpy(theirs, &first_size, sizeof first_size);
    mk_sized_write(theirs, ours, size);
}
