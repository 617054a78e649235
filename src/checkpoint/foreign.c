#include "checkpoint/foreign.h"

#include "base/numbers.h"
#include <strings.h>

static const char WEB_PAGE[] = "a web page (HTML), saved in place of the download";
static const char PICKLE[] = "a Python pickle, which moekit does not load";
static const char OLD_GGML[] = "in a GGML format older than GGUF";
static const char UTF16[] = "UTF-16 text; save it as UTF-8";

static const struct {
    const char *start, *meaning;
} signatures[] = {
    {"version https://git-lfs", "a Git LFS pointer; fetch the real file with 'git lfs pull'"},
    {"/annex/objects", "a git-annex pointer; fetch the real file with 'git annex get'"},
    {"<!doctype", WEB_PAGE},
    {"<html", WEB_PAGE},
    {"PK\3\4", "a zip archive, such as an .npz file or a PyTorch pickle"},
    {"\x80\2", PICKLE},
    {"\x80\3", PICKLE},
    {"\x80\4", PICKLE},
    {"\x80\5", PICKLE},
    {"\x1F\x8B", "compressed with gzip; unpack it first"},
    {"\x93NUMPY", "a NumPy array"},
    {"GGUF", "a GGUF file"},
    {"lmgg", OLD_GGML},
    {"fmgg", OLD_GGML},
    {"tjgg", OLD_GGML},
    {"\xFF\xFE", UTF16},
    {"\xFE\xFF", UTF16},
};

static const char *recognize(const struct mk_file *file) {
    static const char zeros[32];
    char start[2 * sizeof zeros] = {0};
    if (file->bytes == 0) return "empty (an incomplete download?)";
    if (mk_file_read(file, 0, mk_min(file->bytes, sizeof start), start, NULL) != MOEKIT_OK)
        return NULL;
    if (memcmp(start, zeros, sizeof zeros) == 0) return "zeros at first (an incomplete download?)";
    if (memcmp(start + 8, MK_PACKED_START, sizeof MK_PACKED_START - 1) == 0)
        return "a packed file, which serves its model and does not replace it";
    const char *text = start;
    while (text < start + 4 && (*text == '\n' || *text == '\r' || *text == ' ')) text++;
    for (int64_t i = 0; i < MK_COUNT(signatures); i++)
        if (strncasecmp(text, signatures[i].start, strlen(signatures[i].start)) == 0)
            return signatures[i].meaning;
    return file->bytes < 10 ? "too short (an incomplete download?)" : NULL;
}

void mk_explain_foreign(const struct mk_file *file, const char *expected, moekit_error *error) {
    const char *meaning = recognize(file);
    mk_set_error(error, MOEKIT_ERR_FORMAT, "%s: not %s%s%s", file->path, expected,
                 meaning ? ": it is " : "", meaning ? meaning : "");
}
