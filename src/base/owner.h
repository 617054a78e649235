#ifndef MK_BASE_OWNER_H
#define MK_BASE_OWNER_H

/* A reference to an object from a later folder, such as a model, with the function that releases
 * it. */
struct mk_owner {
    void *object;
    void (*release)(void *object);
};

static inline void mk_release(struct mk_owner owner) {
    if (owner.release) owner.release(owner.object);
}

#endif
