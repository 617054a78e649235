#include "mappings.h"

#include "system.h"

/* A range of a file, and where it is mapped. */
struct place {
    const void *address;
    uint64_t bytes;
    struct view view; /* that holds the address */
    uint64_t offset;  /* of the address, in the file */
};

static bool holds_place(const struct view *view, void *context) {
    struct place *place = context;
    uintptr_t within = (uintptr_t)place->address - (uintptr_t)view->start;
    place->view = *view;
    place->offset = view->offset + within;
    return within < view->bytes;
}

static bool locate(struct place *place) { return system_find_view(holds_place, place); }

static bool shows_file(const struct view *view, const struct place *place) {
    return mk_same_id(view->file, place->view.file);
}

bool mappings_alias(const void *first, const void *second) {
    struct place a = {.address = first}, b = {.address = second};
    return locate(&a) && locate(&b) && shows_file(&a.view, &b) && a.offset == b.offset;
}

static bool is_other(const struct view *view, void *context) {
    const struct place *place = context;
    return shows_file(view, place) && view->start != place->view.start;
}

bool mappings_has_other(const void *start) {
    struct place place = {.address = start};
    return locate(&place) && system_find_view(is_other, &place);
}

static bool expect_runs(const struct view *view, void *place) {
    if (shows_file(view, place)) system_expect_runs(view);
    return false;
}

void mappings_expect_runs(const void *address) {
    struct place place = {.address = address};
    if (locate(&place)) system_find_view(expect_runs, &place);
}

static bool drop_place(const struct view *view, void *context) {
    const struct place *place = context;
    uint64_t page = system_page_bytes();
    uint64_t begin = (place->offset + page - 1) / page * page;
    uint64_t end = (place->offset + place->bytes) / page * page;
    if (begin < view->offset) begin = view->offset;
    if (end > view->offset + view->bytes) end = view->offset + view->bytes;
    if (shows_file(view, place) && begin < end)
        system_drop_pages(view->start + (begin - view->offset), end - begin);
    return false;
}

void mappings_drop(const void *data, size_t bytes) {
    struct place place = {.address = data, .bytes = bytes};
    if (locate(&place)) system_find_view(drop_place, &place);
}
