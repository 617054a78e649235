#include "base/numbers.h"
#include "check/mistakes.h"
#include "json.h"
#include "progress.h"

enum { LISTED_TOKENS = 10 };

static const char *const verdict_names[] = {"same", "near tie", "different"};

struct tally {
    int64_t off, verdicts[3];
};

static struct tally count_up(const struct comparison *c) {
    struct tally tally = {0};
    for (int64_t t = 0; t < c->job.tokens; t++) {
        tally.off += c->errors[t] > c->tolerance;
        tally.verdicts[c->verdicts[t]]++;
    }
    return tally;
}

static double error_at_rank(const struct comparison *c, int64_t rank) {
    return c->errors[c->worst_first[rank]];
}

static void print_only_in(const char *whose, const int32_t *ids, const int32_t *others,
                          int64_t top_k) {
    printf("%s", whose);
    for (int64_t k = 0; k < top_k; k++)
        if (!has_expert(others, top_k, ids[k])) printf(" %d", ids[k]);
}

static void print_token(const struct comparison *c, int64_t t) {
    int64_t top_k = c->job.info.top_k;
    if (isfinite(c->errors[t])) printf("%7" PRId64 " %10.2e", t, c->errors[t]);
    else printf("%7" PRId64 " not finite", t);
    if (c->verdicts[t] != ROUTING_SAME) {
        printf("   %s:", verdict_names[c->verdicts[t]]);
        print_only_in(" theirs", c->ids + t * top_k, c->our_ids + t * top_k, top_k);
        print_only_in(", ours", c->our_ids + t * top_k, c->ids + t * top_k, top_k);
    }
    putchar('\n');
}

static void print_text(const struct comparison *c, const struct tally *tally,
                       const struct diagnosis *diagnosis) {
    int64_t tokens = c->job.tokens;
    printf("output   %" PRId64 " of %" PRId64
           " tokens are off by more than %g; the median error is %.2e, the worst %.2e\n",
           tally->off, tokens, c->tolerance, error_at_rank(c, tokens / 2), error_at_rank(c, 0));
    if (c->their_ids.data)
        printf("routing  %" PRId64 " tokens agree, %" PRId64 " differ by a near tie, %" PRId64
               " really differ; errors are measured with their experts\n",
               tally->verdicts[ROUTING_SAME], tally->verdicts[ROUTING_NEAR_TIE],
               tally->verdicts[ROUTING_DIFFERENT]);
    else
        printf("routing  not given (--experts); %" PRId64
               " tokens look like near ties that fell the other way\n",
               tally->verdicts[ROUTING_NEAR_TIE]);
    if (diagnosis->text)
        printf(
            "cause    %s\n         making that mistake here brings the error from %.2e to %.2e\n",
            diagnosis->text, diagnosis->before, diagnosis->after);
    else if (tally->off) printf("cause    none of the usual mistakes explains it\n");

    printf("\n  token      error   routing\n");
    int64_t listed = mk_min(tokens, LISTED_TOKENS);
    for (int64_t i = 0; i < listed; i++) print_token(c, c->worst_first[i]);
    for (int verdict = ROUTING_DIFFERENT, room = LISTED_TOKENS; verdict > ROUTING_SAME; verdict--)
        for (int64_t i = listed; i < tokens && room > 0; i++) {
            if ((int)c->verdicts[c->worst_first[i]] != verdict) continue;
            print_token(c, c->worst_first[i]);
            room--;
        }
}

static void print_as_json(const struct comparison *c, const struct tally *tally,
                          const struct diagnosis *diagnosis, bool agree) {
    json_object *object = json_object_new_object();
    put_bool(object, "agree", agree);
    put_real(object, "tolerance", c->tolerance);
    put_integer(object, "tokens_off", tally->off);
    put_integer(object, "near_ties", tally->verdicts[ROUTING_NEAR_TIE]);
    put_integer(object, "routing_differences", tally->verdicts[ROUTING_DIFFERENT]);
    put_text(object, "mistake", diagnosis->key);
    put_text(object, "explanation", diagnosis->text);
    json_object *tokens = json_object_new_array();
    for (int64_t t = 0; t < c->job.tokens; t++) {
        json_object *token = json_object_new_object();
        bool known = c->their_ids.data || c->verdicts[t] != ROUTING_SAME;
        put_real(token, "error", c->errors[t]);
        put_text(token, "routing", known ? verdict_names[c->verdicts[t]] : NULL);
        json_object_array_add(tokens, token);
    }
    json_object_object_add(object, "tokens", tokens);
    print_json(object);
}

static moekit_status report(struct comparison *c, const struct arguments *arguments,
                            moekit_error *error) {
    MK_TRY(comparison_make(c, arguments, error));
    struct diagnosis diagnosis;
    MK_TRY(diagnose(c, &diagnosis, error));
    progress_clear();
    struct tally tally = count_up(c);
    bool agree = !tally.off && !tally.verdicts[ROUTING_DIFFERENT] && !diagnosis.key;
    if (arguments->flags[FLAG_JSON]) print_as_json(c, &tally, &diagnosis, agree);
    else print_text(c, &tally, &diagnosis);
    return agree ? MOEKIT_OK : mk_fail(error, MOEKIT_ERR_FORMAT, "the layers differ");
}

static moekit_status run(const struct arguments *arguments, moekit_error *error) {
    struct comparison comparison;
    moekit_status status = report(&comparison, arguments, error);
    comparison_close(&comparison);
    return status;
}

static moekit_status check_usage(const struct arguments *arguments, moekit_error *error) {
    return parse_real(arguments, FLAG_TOLERANCE, 0, 1, &(double){0}, error);
}

const struct command check_command = {
    .name = "check",
    .usage = "MODEL --layer N --input X.npy --against THEIRS.npy [options]",
    .summary = "compare another engine's output with moekit's, and look for the cause",
    .details =
        "Compares another engine's output for one layer with moekit's, in f32 unless told\n"
        "otherwise. It gives each token's relative L2 error, tells near ties in routing from\n"
        "real differences, and names a usual mistake if one explains the error.\n"
        "The exit status is 0 if the layers agree, and 1 if not.",
    .required = BIT(LAYER) | BIT(INPUT) | BIT(AGAINST),
    .optional = BIT(EXPERTS) | BIT(TOKEN_IDS) | BIT(TOLERANCE) | BIT(JSON) | ENGINE_FLAGS,
    .check = check_usage,
    .run = run,
};
