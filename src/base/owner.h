#ifndef MK_BASE_OWNER_H
#define MK_BASE_OWNER_H

/* An object of another part, and how to let go of it. */
struct mk_owner {
    void *object;
    void (*release)(void *object);
};

static inline void mk_release(struct mk_owner owner) {
    if (owner.release) owner.release(owner.object);
}

#endif
