#include "outputs.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* A file is written beside its place and renamed into it. A device or a pipe is written directly.
 */
struct target {
    bool direct, standard_output;
    mode_t mode;              /* of the file that it replaces, or 0 */
    char path[2 * PATH_MAX];  /* with links followed */
    char draft[2 * PATH_MAX]; /* empty unless it exists */
};

static moekit_status fail_writing(const char *path, moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_IO, "cannot write %s: %s", path, strerror(errno));
}

static moekit_status locate(const char *path, struct target *target, moekit_error *error) {
    *target = (struct target){0};
    struct stat facts;
    if (stat(path, &facts) == 0) {
        errno = EISDIR;
        if (S_ISDIR(facts.st_mode) || access(path, W_OK) != 0) return fail_writing(path, error);
        struct stat ours;
        target->standard_output = fstat(STDOUT_FILENO, &ours) == 0 && ours.st_dev == facts.st_dev &&
                                  ours.st_ino == facts.st_ino;
        target->direct = target->standard_output || !S_ISREG(facts.st_mode);
        target->mode = facts.st_mode & 0777;
        return target->direct || realpath(path, target->path) ? MOEKIT_OK
                                                              : fail_writing(path, error);
    }
    if (errno != ENOENT || !*path || path[strlen(path) - 1] == '/')
        return fail_writing(path, error);
    char copy[PATH_MAX];
    char folder[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    if (!realpath(dirname(copy), folder) || access(folder, W_OK) != 0)
        return fail_writing(path, error);
    const char *slash = strrchr(path, '/');
    snprintf(target->path, sizeof target->path, "%s/%s", folder, slash ? slash + 1 : path);
    return MOEKIT_OK;
}

static moekit_status locate_all(const struct output *outputs, struct target *targets,
                                moekit_error *error) {
    for (int i = 0; i < MAX_OUTPUTS; i++) {
        if (!outputs[i].path) continue;
        MK_TRY(locate(outputs[i].path, &targets[i], error));
        for (int j = 0; j < i && !targets[i].direct; j++)
            if (!strcmp(targets[i].path, targets[j].path))
                return mk_fail(error, MOEKIT_ERR_ARGUMENT, "two outputs would both go to %s",
                               outputs[i].path);
    }
    return MOEKIT_OK;
}

static struct target targets[MAX_OUTPUTS]; /* static, for the signal handler */

moekit_status check_outputs(const struct output outputs[MAX_OUTPUTS], moekit_error *error) {
    return locate_all(outputs, targets, error);
}

static void remove_drafts(void) {
    for (int i = 0; i < MAX_OUTPUTS; i++)
        if (targets[i].draft[0]) unlink(targets[i].draft);
}

static void end_by_signal(int number) {
    remove_drafts();
    signal(number, SIG_DFL);
    raise(number);
}

static FILE *open_target(const char *path, struct target *target) {
    if (target->standard_output) return fdopen(dup(STDOUT_FILENO), "wb");
    if (target->direct) return fopen(path, "wb");
    int folder_length = (int)(strrchr(target->path, '/') - target->path);
    snprintf(target->draft, sizeof target->draft, "%.*s/.moekit-%d-%d", folder_length, target->path,
             (int)getpid(), (int)(target - targets));
    FILE *file = fopen(target->draft, "wbx");
    if (!file) target->draft[0] = '\0';
    else if (target->mode) fchmod(fileno(file), target->mode);
    return file;
}

static moekit_status write_array(const struct output *output, struct target *target,
                                 moekit_error *error) {
    FILE *file = open_target(output->path, target);
    if (!file) return fail_writing(output->path, error);
    char header[MK_NPY_HEADER_BYTES];
    size_t length = mk_npy_header(&output->array, header);
    size_t count = output->array.count;
    bool written = fwrite(header, 1, length, file) == length &&
                   fwrite(output->array.data, sizeof(float), count, file) == count;
    return fclose(file) == 0 && written ? MOEKIT_OK : fail_writing(output->path, error);
}

static moekit_status write_all(const struct output *outputs, moekit_error *error) {
    MK_TRY(locate_all(outputs, targets, error));
    for (int i = 0; i < MAX_OUTPUTS; i++)
        if (outputs[i].path) MK_TRY(write_array(&outputs[i], &targets[i], error));
    for (int i = 0; i < MAX_OUTPUTS; i++)
        if (targets[i].draft[0] && rename(targets[i].draft, targets[i].path) != 0)
            return fail_writing(outputs[i].path, error);
    return MOEKIT_OK;
}

moekit_status write_outputs(const struct output outputs[MAX_OUTPUTS], moekit_error *error) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++)
        if (signal(endings[i], end_by_signal) == SIG_IGN) signal(endings[i], SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* so that a limit on file size is an error like any other */
    moekit_status status = write_all(outputs, error);
    if (status != MOEKIT_OK) remove_drafts();
    return status;
}
