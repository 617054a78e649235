/* The tiers in the summary, on the page and in JSON. */
#ifndef MK_CLI_REPORT_TIER_TEXT_H
#define MK_CLI_REPORT_TIER_TEXT_H

#include "json.h"
#include "report/tiers.h"

void write_tiers(FILE *stream, const struct tiers *tiers, bool html);
json_object *json_tiers(const struct tiers *tiers);

#endif
