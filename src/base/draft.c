#include "base/draft.h"

#include <errno.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static moekit_status fail_writing(const struct mk_draft *draft, moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_IO, "cannot write %s: %s", draft->name, strerror(errno));
}

moekit_status mk_draft_locate(struct mk_draft *draft, const char *name, moekit_error *error) {
    *draft = (struct mk_draft){.name = name};
    struct stat facts;
    if (stat(name, &facts) == 0) {
        errno = EISDIR;
        if (S_ISDIR(facts.st_mode) || access(name, W_OK) != 0) return fail_writing(draft, error);
        struct stat ours;
        draft->standard_output = fstat(STDOUT_FILENO, &ours) == 0 && ours.st_dev == facts.st_dev &&
                                 ours.st_ino == facts.st_ino;
        draft->direct = draft->standard_output || !S_ISREG(facts.st_mode);
        draft->mode = facts.st_mode & 0777;
        return draft->direct || realpath(name, draft->path) ? MOEKIT_OK
                                                            : fail_writing(draft, error);
    }
    if (errno != ENOENT || !*name || name[strlen(name) - 1] == '/')
        return fail_writing(draft, error);
    char copy[PATH_MAX];
    char folder[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", name);
    if (!realpath(dirname(copy), folder) || access(folder, W_OK) != 0)
        return fail_writing(draft, error);
    const char *slash = strrchr(name, '/');
    snprintf(draft->path, sizeof draft->path, "%s/%s", folder, slash ? slash + 1 : name);
    return MOEKIT_OK;
}

static bool name_draft(char *name, size_t room, const char *folder, int folder_length) {
    static atomic_int drafts;
    return (size_t)snprintf(name, room, "%.*s/.moekit-%d-%d", folder_length, folder, (int)getpid(),
                            drafts++) < room;
}

static FILE *open_stream(struct mk_draft *draft) {
    if (draft->standard_output) return fdopen(dup(STDOUT_FILENO), "wb");
    if (draft->direct) return fopen(draft->name, "wbe");
    int folder_length = (int)(strrchr(draft->path, '/') - draft->path);
    FILE *stream = NULL;
    do { /* a killed process with the same id, as containers give, may have left its drafts */
        name_draft(draft->unfinished, sizeof draft->unfinished, draft->path, folder_length);
        stream = fopen(draft->unfinished, "wbxe");
    } while (!stream && errno == EEXIST);
    if (!stream) draft->unfinished[0] = '\0';
    else if (draft->mode) fchmod(fileno(stream), draft->mode);
    return stream;
}

moekit_status mk_draft_write(struct mk_draft *draft, mk_writer *write, const void *context,
                             moekit_error *error) {
    FILE *stream = open_stream(draft);
    if (!stream) return fail_writing(draft, error);
    bool written = write(stream, context) && !ferror(stream);
    return fclose(stream) == 0 && written ? MOEKIT_OK : fail_writing(draft, error);
}

moekit_status mk_draft_publish(struct mk_draft *draft, moekit_error *error) {
    if (draft->unfinished[0] && rename(draft->unfinished, draft->path) != 0)
        return fail_writing(draft, error);
    draft->unfinished[0] = '\0';
    return MOEKIT_OK;
}

bool mk_draft_folder(const char *place, char draft[PATH_MAX]) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", place);
    const char *parent = dirname(copy);
    do {
        errno = ENAMETOOLONG;
        if (name_draft(draft, PATH_MAX, parent, PATH_MAX) && mkdir(draft, 0777) == 0) return true;
    } while (errno == EEXIST);
    return false;
}

moekit_status mk_output_path(const char *name, char **path, moekit_error *error) {
    struct mk_draft draft;
    MK_TRY(mk_draft_locate(&draft, name, error));
    *path = strdup(draft.direct ? name : draft.path);
    return *path ? MOEKIT_OK : mk_fail_memory(error, "a file name");
}

moekit_status mk_write_file(const char *name, mk_writer *write, const void *context,
                            moekit_error *error) {
    struct mk_draft draft;
    MK_TRY(mk_draft_locate(&draft, name, error));
    moekit_status status = mk_draft_write(&draft, write, context, error);
    if (status == MOEKIT_OK) status = mk_draft_publish(&draft, error);
    mk_draft_discard(&draft);
    return status;
}
