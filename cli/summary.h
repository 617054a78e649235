/* A layer's description in words. */
#ifndef MK_CLI_SUMMARY_H
#define MK_CLI_SUMMARY_H

#include <moekit/layer.h>

struct short_text {
    char text[64];
};

/* Such as "21.2 MB". */
struct short_text bytes_text(int64_t bytes);

const char *score_name(moekit_score score);
const char *activation_name(moekit_activation activation);

/* A few indented lines. */
void print_layer_summary(const moekit_layer_info *info);

#endif
