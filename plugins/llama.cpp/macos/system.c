#include "../system.h"

#include "../posix/magic.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <libproc.h>
#include <mach/vm_prot.h>
#include <stdlib.h>
#include <unistd.h>

/* The host keeps pointers into the plug-in, so it must not be unloaded before the end. */
void system_at_exit(void (*function)(void)) {
    Dl_info self;
    if (dladdr((const void *)function, &self))
        dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    atexit(function);
}

void system_visit_open_files(const char magic[4], open_file_visitor *visit, void *context) {
    int bytes = proc_pidinfo(getpid(), PROC_PIDLISTFDS, 0, NULL, 0);
    struct proc_fdinfo *files = bytes > 0 ? malloc(bytes) : NULL;
    bytes = files ? proc_pidinfo(getpid(), PROC_PIDLISTFDS, 0, files, bytes) : 0;
    for (int i = 0; i < bytes / (int)sizeof *files; i++) {
        char path[MK_PATH_MAX];
        if (files[i].proc_fdtype == PROX_FDTYPE_VNODE && has_magic(files[i].proc_fd, magic) &&
            fcntl(files[i].proc_fd, F_GETPATH, path) == 0)
            visit(path, path, context);
    }
    free(files);
}

/* Each call describes the first region that ends after the address. */
bool system_find_view(bool (*visit)(const struct view *view, void *context), void *context) {
    struct proc_regionwithpathinfo region;
    const struct proc_regioninfo *place = &region.prp_prinfo;
    const struct vinfo_stat *file = &region.prp_vip.vip_vi.vi_stat;
    for (uint64_t address = 0; proc_pidinfo(getpid(), PROC_PIDREGIONPATHINFO, address, &region,
                                            sizeof region) == sizeof region;
         address = place->pri_address + place->pri_size) {
        struct view view = {(uint8_t *)(uintptr_t)place->pri_address, place->pri_size,
                            place->pri_offset, .file = {file->vst_dev, file->vst_ino}};
        if (file->vst_ino && place->pri_protection == VM_PROT_READ && visit(&view, context))
            return true;
    }
    return false;
}
