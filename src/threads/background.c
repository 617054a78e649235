#include "threads/background.h"

#include <signal.h>

int mk_start_background(pthread_t *thread, size_t stack_bytes, void *(*run)(void *),
                        void *context) {
    pthread_attr_t attributes;
    int fault = pthread_attr_init(&attributes);
    if (fault) return fault;
    if (stack_bytes) pthread_attr_setstacksize(&attributes, stack_bytes);
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    fault = pthread_create(thread, &attributes, run, context);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    pthread_attr_destroy(&attributes);
    return fault;
}
