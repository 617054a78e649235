/* What a device cache would make of a trace: where its decoding steps would find their experts, and
 * the speed that this predicts for a given card, bus, RAM and disk. */
#ifndef MK_CLI_REPORT_TIERS_H
#define MK_CLI_REPORT_TIERS_H

#include "cache/split.h"
#include "report/load.h"

enum tier { TIER_DEVICE, TIER_RAM, TIER_DISK, TIER_COUNT };
enum placement { PLACEMENT_MOEKIT, PLACEMENT_LRU, PLACEMENT_FIXED, PLACEMENT_COUNT };
enum { PREDICTED_PROMPT = 4096 };

struct machine {
    int64_t device_budget, ram_budget; /* the second may be 0, for no limit */
    double gb_per_second[MK_WORKERS], disk_gb_per_second;
};

/* Tokens a second, of the experts alone. */
struct prediction {
    double decoding, prompt;
};

/* The first half of the trace warms the caches, and these figures are of the second. */
struct tiers {
    struct machine machine;
    int64_t slots, tokens;
    double shares[TIER_COUNT];         /* of the requests */
    double hit_rates[PLACEMENT_COUNT]; /* on the device */
    double uploads_per_token;
    struct prediction with_device, cpu_alone;
};

moekit_status tiers_predict(struct tiers *tiers, const struct mk_recording *recording,
                            const struct load *load, moekit_error *error);

#endif
