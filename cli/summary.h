/* Layers and their caches in words. */
#ifndef MK_CLI_SUMMARY_H
#define MK_CLI_SUMMARY_H

#include <moekit/cache.h>
#include <moekit/resident.h>
#include <stdio.h>

struct short_text {
    char text[64];
};

/* Such as "21.2 MB". */
struct short_text bytes_text(int64_t bytes);

const char *score_name(moekit_score score);
const char *activation_name(moekit_activation activation);

enum { MAX_NORMS = 6 };

/* Names the norms that a layer has, and returns their count. */
int list_norms(const moekit_layer_info *info, const char *names[MAX_NORMS]);

/* A few indented lines. */
void print_layer_summary(const moekit_layer_info *info);

/* One line each. */
void print_counters(FILE *stream, const moekit_cache_counters *counters);
void print_routing_stats(FILE *stream, const moekit_routing_stats *routing_stats);

#endif
