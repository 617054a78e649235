#include "base/system.h"

#include "base/numbers.h"
#include <fcntl.h>
#include <limits.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static FILE *open_in(const char *folder, const char *name) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "re");
}

/* The number after `key` at the start of a line. -1 if there is none, as for a limit of "max". */
static int64_t read_number(const char *folder, const char *name, const char *key) {
    FILE *file = open_in(folder, name);
    if (!file) return -1;
    int64_t value = -1;
    char line[256];
    while (value < 0 && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0) continue;
        char *end = NULL;
        int64_t number = strtoll(line + strlen(key), &end, 10);
        if (end > line + strlen(key)) value = number;
    }
    fclose(file);
    return value;
}

struct cgroup_version {
    const char *marker; /* before the group's path in /proc/self/cgroup */
    const char *mount, *limits[2], *usage, *file_caches[2];
};

/* clang-format off */
static const struct cgroup_version versions[] = {
    {"::", "/sys/fs/cgroup", {"memory.max", "memory.high"}, "memory.current",
     {"active_file ", "inactive_file "}},
    {":memory:", "/sys/fs/cgroup/memory", {"memory.limit_in_bytes"}, "memory.usage_in_bytes",
     {"total_active_file ", "total_inactive_file "}},
};
/* clang-format on */

static int64_t left_in_group(const struct cgroup_version *version, const char *folder) {
    int64_t used = read_number(folder, version->usage, "");
    for (int i = 0; i < 2; i++)
        used -= mk_max(0, read_number(folder, "memory.stat", version->file_caches[i]));
    int64_t left = INT64_MAX;
    for (int i = 0; i < 2 && version->limits[i]; i++) {
        int64_t limit = read_number(folder, version->limits[i], "");
        if (limit >= 0) left = mk_min(left, mk_max(0, limit - mk_max(0, used)));
    }
    return left;
}

/* Any group above may be the tightest, and a container sees its own group as the top one. */
static int64_t left_in_groups(const char *root, const struct cgroup_version *version, char *group) {
    int64_t left = INT64_MAX;
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        *end = '\0';
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%s%s%s", root, version->mount, group);
        left = mk_min(left, left_in_group(version, folder));
    }
    return left;
}

int64_t mk_free_memory(const char *root) {
    int64_t kib = read_number(root, "proc/meminfo", "MemAvailable:");
    int64_t left = kib >= 0 ? kib << 10 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups) return left;
    char line[1024];
    while (fgets(line, sizeof line, groups))
        for (int i = 0; i < MK_COUNT(versions); i++) {
            char *marker = strchr(line, ':');
            size_t length = strlen(versions[i].marker);
            if (marker && !strncmp(marker, versions[i].marker, length))
                left = mk_min(left, left_in_groups(root, &versions[i], marker + length));
        }
    fclose(groups);
    return left;
}

moekit_status mk_pages_resize(struct mk_pages *pages, int64_t bytes, moekit_error *error) {
    ASAN_UNPOISON_MEMORY_REGION(pages->data, pages->bytes);
    if (pages->bytes == bytes) return MOEKIT_OK;
    void *data =
        pages->data ? mremap(pages->data, pages->bytes, bytes, MREMAP_MAYMOVE)
                    : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
        mk_pages_free(pages);
        return mk_fail_memory(error, "an expert");
    }
    madvise(data, bytes, MADV_HUGEPAGE); /* neighbouring mappings merge, and share huge pages */
    *pages = (struct mk_pages){data, bytes};
    return MOEKIT_OK;
}

void *mk_direct_buffer(int64_t bytes) {
    void *buffer = aligned_alloc(MK_HUGE_PAGE, bytes);
    if (buffer) madvise(buffer, bytes, MADV_HUGEPAGE);
    return buffer;
}

/* The flag belongs to a descriptor, which buffered reads share. Opening another costs microseconds,
 * and keeps a checkpoint of many shards within the limit on open files. */
int64_t mk_file_read_direct(const struct mk_file *file, int64_t offset, int64_t bytes, void *out) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file->descriptor);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    if (descriptor < 0) return 0;
    int64_t got = pread(descriptor, out, bytes, offset);
    close(descriptor);
    return mk_max(got, 0);
}
