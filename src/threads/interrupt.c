#include "threads/interrupt.h"

#include "os/clock.h"

/* A check may be slow: Python's has to take the GIL. */
static const double seconds_between_checks = 0.1;

static _Thread_local struct {
    moekit_interrupt_check *check;
    void *context;
    double next_time;
    bool checking; /* so that a check may call the library itself */
} caller;

void moekit_set_interrupt_check(moekit_interrupt_check *check, void *context) {
    caller.check = check;
    caller.context = context;
    caller.next_time = 0;
}

moekit_status mk_check_interrupt(moekit_error *error) {
    if (!caller.check || caller.checking || mk_seconds_now() < caller.next_time) return MOEKIT_OK;
    caller.checking = true;
    bool stop = caller.check(caller.context);
    caller.checking = false;
    caller.next_time = mk_seconds_now() + seconds_between_checks;
    return stop ? mk_fail(error, MOEKIT_ERR_INTERRUPTED, "the call was interrupted") : MOEKIT_OK;
}
