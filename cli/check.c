#include "base/numbers.h"
#include "check/diagnosis.h"
#include "json.h"
#include "progress.h"

enum { LISTED_TOKENS = 10 };

static const char *const verdict_names[] = {"same", "near tie", "different"};

struct tally {
    int64_t off, weights_off, verdicts[3];
    double worst_weights;
};

static struct tally count_up(const struct comparison *c) {
    struct tally tally = {0};
    for (int64_t t = 0; t < c->job.tokens; t++) {
        tally.off += c->errors[t] > c->tolerance;
        tally.weights_off += c->weight_errors[t] > c->tolerance;
        tally.worst_weights = fmax(tally.worst_weights, c->weight_errors[t]);
        tally.verdicts[c->verdicts[t]]++;
    }
    return tally;
}

static double nth_worst_error(const struct comparison *c, int64_t n) {
    return c->errors[c->worst_first[n]];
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

static void print_weights(const struct comparison *c, const struct tally *tally) {
    printf("weights  %" PRId64 " of %" PRId64
           " tokens are off by more than %g; the worst error is %.2e\n",
           tally->weights_off, c->job.tokens, c->tolerance, tally->worst_weights);
    if (c->weights_lack_scale)
        printf(
            "         they lack the routed scale of %g, which may be applied to the sum instead\n",
            c->job.info.scale);
    if (c->weights_factor.stands_out)
        printf("         they are %.4g times the right ones\n", c->weights_factor.value);
}

static void print_text(const struct comparison *c, const struct tally *tally,
                       const struct diagnosis *diagnosis) {
    int64_t tokens = c->job.tokens;
    printf("output   %" PRId64 " of %" PRId64
           " tokens are off by more than %g; the median error is %.2e, the worst %.2e\n",
           tally->off, tokens, c->tolerance, nth_worst_error(c, tokens / 2), nth_worst_error(c, 0));
    if (c->their_ids.data)
        printf("routing  %" PRId64 " tokens agree, %" PRId64 " differ by a near tie, %" PRId64
               " really differ; errors are measured with their experts\n",
               tally->verdicts[ROUTING_SAME], tally->verdicts[ROUTING_NEAR_TIE],
               tally->verdicts[ROUTING_DIFFERENT]);
    else
        printf("routing  not given (--experts); %" PRId64
               " tokens look like near ties that fell the other way\n",
               tally->verdicts[ROUTING_NEAR_TIE]);
    if (c->their_weights.data) print_weights(c, tally);
    if (diagnosis->key)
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

static json_object *weights_json(const struct comparison *c, const struct tally *tally) {
    json_object *object = json_object_new_object();
    put_integer(object, "tokens_off", tally->weights_off);
    put_bool(object, "lack_scale", c->weights_lack_scale);
    put_real(object, "factor", c->weights_factor.stands_out ? c->weights_factor.value : NAN);
    return object;
}

static void print_as_json(const struct comparison *c, const struct tally *tally,
                          const struct diagnosis *diagnosis, bool agree) {
    json_object *object = json_object_new_object();
    put_bool(object, "agree", agree);
    put_real(object, "tolerance", c->tolerance);
    put_integer(object, "tokens_off", tally->off);
    put_integer(object, "near_ties", tally->verdicts[ROUTING_NEAR_TIE]);
    put_integer(object, "routing_differences", tally->verdicts[ROUTING_DIFFERENT]);
    bool has_weights = c->their_weights.data;
    json_object_object_add(object, "weights", has_weights ? weights_json(c, tally) : NULL);
    put_text(object, "mistake", diagnosis->key);
    put_text(object, "explanation", diagnosis->key ? diagnosis->text : NULL);
    put_real(object, "factor", diagnosis->factor);
    json_object *tokens = json_object_new_array();
    for (int64_t t = 0; t < c->job.tokens; t++) {
        json_object *token = json_object_new_object();
        bool known = c->their_ids.data || c->verdicts[t] != ROUTING_SAME;
        put_real(token, "error", c->errors[t]);
        put_real(token, "weights_error", has_weights ? c->weight_errors[t] : NAN);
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
    bool agree = !tally.off && !tally.verdicts[ROUTING_DIFFERENT] && !tally.weights_off &&
                 !c->weights_factor.stands_out && !diagnosis.key;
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
    if (arguments->flags[FLAG_WEIGHTS] && !arguments->flags[FLAG_EXPERTS])
        return fail_usage(error,
                          "--routing-weights needs --experts, which says whose weights they are");
    return parse_real(arguments, FLAG_TOLERANCE, 0, 1, &(double){0}, error);
}

const struct command check_command = {
    .name = "check",
    .usage = "MODEL --layer N --input X.npy --against THEIRS.npy [options]",
    .summary = "compare another engine's output with moekit's, and look for the cause",
    .details =
        "Compares another engine's output for one layer with moekit's, in f32 unless told\n"
        "otherwise. It gives each token's relative L2 error, tells near ties in routing from\n"
        "real differences, compares the routing weights, and names a usual mistake if one\n"
        "explains the error.\n"
        "The exit status is 0 if the layers agree, and 1 if not.",
    .print_more_help = print_mistakes,
    .required = BIT(LAYER) | BIT(INPUT) | BIT(AGAINST),
    .optional =
        BIT(EXPERTS) | BIT(WEIGHTS) | BIT(TOKEN_IDS) | BIT(TOLERANCE) | BIT(JSON) | COMPUTE_FLAGS,
    .check = check_usage,
    .run = run,
};
