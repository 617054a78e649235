#include "mappings.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct mapping {
    uint8_t *start;
    uint64_t bytes, offset, inode;
    char device[16];
};

static bool next_mapping(FILE *list, struct mapping *mapping) {
    void *start, *end;
    char access[5];
    while (fscanf(list, "%p-%p %4s %" SCNx64 " %15s %" SCNu64 "%*[^\n]", &start, &end, access,
                  &mapping->offset, mapping->device, &mapping->inode) == 6) {
        mapping->start = start;
        mapping->bytes = (uintptr_t)end - (uintptr_t)start;
        if (mapping->inode && strcmp(access, "r--s") == 0) return true;
    }
    return false;
}

/* The file behind an address, with the address's own offset. */
static bool locate(const void *address, struct mapping *place) {
    FILE *list = fopen("/proc/self/maps", "re");
    if (!list) return false;
    bool found = false;
    while (!found && next_mapping(list, place))
        found = (uintptr_t)address - (uintptr_t)place->start < place->bytes;
    if (found) place->offset += (uintptr_t)address - (uintptr_t)place->start;
    fclose(list);
    return found;
}

static bool same_file(const struct mapping *first, const struct mapping *second) {
    return first->inode == second->inode && strcmp(first->device, second->device) == 0;
}

bool mappings_alias(const void *first, const void *second) {
    struct mapping a, b;
    return locate(first, &a) && locate(second, &b) && same_file(&a, &b) && a.offset == b.offset;
}

/* The list, if the address is in a file. */
static FILE *list_for(const void *address, struct mapping *place) {
    return locate(address, place) ? fopen("/proc/self/maps", "re") : NULL;
}

bool mappings_has_other(const void *start) {
    struct mapping place, mapping;
    FILE *list = list_for(start, &place);
    if (!list) return false;
    bool found = false;
    while (!found && next_mapping(list, &mapping))
        found = same_file(&place, &mapping) && mapping.start != place.start;
    fclose(list);
    return found;
}

void mappings_advise(const void *address, int advice) {
    struct mapping place, mapping;
    FILE *list = list_for(address, &place);
    if (!list) return;
    while (next_mapping(list, &mapping))
        if (same_file(&place, &mapping)) madvise(mapping.start, mapping.bytes, advice);
    fclose(list);
}

void mappings_drop(const void *data, size_t bytes) {
    struct mapping place, mapping;
    FILE *list = list_for(data, &place);
    if (!list) return;
    uint64_t page = sysconf(_SC_PAGESIZE);
    uint64_t first = (place.offset + page - 1) / page * page;
    uint64_t last = (place.offset + bytes) / page * page;
    while (next_mapping(list, &mapping)) {
        uint64_t begin = first > mapping.offset ? first : mapping.offset;
        uint64_t end = mapping.offset + mapping.bytes;
        if (end > last) end = last;
        if (!same_file(&place, &mapping) || begin >= end) continue;
        munlock(mapping.start + (begin - mapping.offset), end - begin);
        madvise(mapping.start + (begin - mapping.offset), end - begin, MADV_DONTNEED);
    }
    fclose(list);
}
