#include "cluster/launch.h"

#include "base/numbers.h"
#include "os/process.h"
#include <limits.h>
#include <stdlib.h>

#define QUOTED(name) #name
#define NAME_OF(macro) QUOTED(macro)

static const char module_name[] = "libmoekit_transport.so";

int64_t moekit_launched_ranks(void) {
    /* Slurm counts the tasks of every job, so its count stands only where it offers PMIx. */
    const char *const names[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE",
                                 getenv("PMIX_RANK") ? "SLURM_STEP_NUM_TASKS" : ""};
    const char *wanted = getenv("MOEKIT_MPI");
    if (wanted && !strcmp(wanted, "0")) return 1;
    for (int i = 0; i < MK_COUNT(names); i++) {
        const char *text = getenv(names[i]);
        if (text) return mk_max(1, mk_min(strtoll(text, NULL, 10), INT_MAX));
    }
    return 1;
}

/* The transport's folder holds its source too. In a build it is below this code's own folder, and
 * once installed it is beside that, or for the plug-in the same. */
static moekit_status find_folder(const char *given, char folder[MK_PATH_MAX], moekit_error *error) {
    static const char *const places[] = {"libexec/moekit", "../libexec/moekit", "."};
    const char *named = getenv("MOEKIT_TRANSPORT_DIR");
    if (named && *named) given = named;
    if (given) {
        snprintf(folder, MK_PATH_MAX, "%s", given);
        return MOEKIT_OK;
    }
    char own[MK_PATH_MAX] = "";
    bool known = mk_own_module_path(own);
    int length = (int)(mk_base_name(own) - own);
    for (int i = 0; known && i < MK_COUNT(places); i++) {
        char source[MK_PATH_MAX + 32];
        snprintf(folder, MK_PATH_MAX, "%.*s%s", length, own, places[i]);
        snprintf(source, sizeof source, "%s/transport.c", folder);
        if (mk_path_exists(source)) return MOEKIT_OK;
    }
    return mk_fail(
        error, MOEKIT_ERR_UNSUPPORTED,
        "there is no libexec/moekit near %s: set MOEKIT_TRANSPORT_DIR to the folder of %s", own,
        module_name);
}

static moekit_status load_transport(const char *given, const struct mk_transport **transport,
                                    moekit_error *error) {
    char folder[MK_PATH_MAX];
    char path[MK_PATH_MAX + sizeof module_name];
    MK_TRY(find_folder(given, folder, error));
    snprintf(path, sizeof path, "%s/%s", folder, module_name);
    if (!mk_path_exists(path))
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "this moekit was built without MPI. With an MPI installed, add it by: cd "
                       "'%s' && mpicc -O2 -shared -fPIC transport.c -o %s",
                       folder, module_name);
    void *module = mk_library_open(path);
    if (!module)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "cannot load moekit's transport for MPI: %s",
                       mk_library_error());
    *transport = mk_library_symbol(module, NAME_OF(MK_TRANSPORT));
    if (*transport) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "%s is from another version of moekit: remove it, and build it again", path);
}

moekit_status mk_open_endpoint(const moekit_cluster_options *options,
                               const struct mk_transport **transport, struct mk_endpoint *endpoint,
                               moekit_error *error) {
    MK_TRY(load_transport(options->transport_dir, transport, error));
    *endpoint = (struct mk_endpoint){options->communicator, .tag = MOEKIT_CLUSTER_TAG};
    if (!(*transport)->open(endpoint, options->has_communicator))
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "%s", endpoint->failure);
    /* Under another MPI's launcher each process takes itself for the only one. */
    if (endpoint->ranks > 1 || options->has_communicator || moekit_launched_ranks() == 1)
        return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "it was started as %" PRId64
                   " ranks that cannot find each other: use the mpirun "
                   "of the MPI that %s was built with",
                   moekit_launched_ranks(), module_name);
}
