/* The floating-point mode and the spin-wait hint, which threads need from the processor. */
#ifndef MK_OS_PROCESSOR_H
#define MK_OS_PROCESSOR_H

#ifdef __x86_64__
#include <xmmintrin.h>

/* fegetenv() would also save the x87 unit, which is slow and which nothing here uses. */
typedef unsigned mk_float_mode;
static inline mk_float_mode mk_get_float_mode(void) { return _mm_getcsr(); }
static inline void mk_set_float_mode(mk_float_mode mode) { _mm_setcsr(mode); }
#else
#include <fenv.h>

typedef fenv_t mk_float_mode;

static inline mk_float_mode mk_get_float_mode(void) {
    fenv_t mode;
    fegetenv(&mode);
    return mode;
}

static inline void mk_set_float_mode(mk_float_mode mode) { fesetenv(&mode); }
#endif

/* Call this in each iteration of a spin loop. */
static inline void mk_pause(void) {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
