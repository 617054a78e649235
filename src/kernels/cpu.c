#include "kernels/cpu.h"

#include "os/system.h"
#include <pthread.h>

#define BIT(n) (1U << (n))

enum { FMA = 12, OSXSAVE = 27, AVX = 28, F16C = 29 };                         /* leaf 1, ecx */
enum { AVX2 = 5, AVX512F = 16, AVX512DQ = 17, AVX512BW = 30, AVX512VL = 31 }; /* leaf 7, ebx */
enum { AVX512_VNNI = 11 };                                                    /* leaf 7, ecx */
enum { AVX_VNNI = 4, AVX512_BF16 = 5 };                                       /* leaf 7.1, eax */
enum { AMX_BF16 = 22, AMX_TILE = 24, AMX_INT8 = 25 };                         /* leaf 7, edx */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xE0, TILE_STATE = 0x60000 };

static bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

unsigned mk_x86_features(struct mk_x86_registers registers) {
    if (!has_all(registers.leaf1_ecx, BIT(FMA) | BIT(AVX) | BIT(F16C)) ||
        !has_all(registers.leaf7_ebx, BIT(AVX2)) || !has_all(registers.saved_state, YMM_STATE))
        return 0;
    bool avx512 = has_all(registers.leaf7_ebx,
                          BIT(AVX512F) | BIT(AVX512DQ) | BIT(AVX512BW) | BIT(AVX512VL)) &&
                  has_all(registers.saved_state, ZMM_STATE);
    unsigned features = MK_CPU_AVX2;
    if (has_all(registers.leaf7_1_eax, BIT(AVX_VNNI))) features |= MK_CPU_AVX_VNNI;
    if (!avx512) return features;
    features |= MK_CPU_AVX512;
    if (has_all(registers.leaf7_ecx, BIT(AVX512_VNNI))) features |= MK_CPU_AVX512_VNNI;
    if (has_all(registers.leaf7_1_eax, BIT(AVX512_BF16))) features |= MK_CPU_BF16;
    if (has_all(registers.leaf7_edx, BIT(AMX_BF16) | BIT(AMX_TILE) | BIT(AMX_INT8)) &&
        has_all(registers.saved_state, TILE_STATE))
        features |= MK_CPU_AMX;
    return features;
}

#ifdef __x86_64__
#include <cpuid.h>

/* __builtin_cpu_supports() of clang 14 knows neither F16C nor AVX-VNNI. */
static unsigned detect(void) {
    struct mk_x86_registers registers = {0};
    unsigned unused[3];
    unsigned last_subleaf = 0;
    __get_cpuid(1, unused, unused + 1, &registers.leaf1_ecx, unused + 2);
    __get_cpuid_count(7, 0, &last_subleaf, &registers.leaf7_ebx, &registers.leaf7_ecx,
                      &registers.leaf7_edx);
    if (last_subleaf >= 1)
        __get_cpuid_count(7, 1, &registers.leaf7_1_eax, unused, unused + 1, unused + 2);
    if (registers.leaf1_ecx & BIT(OSXSAVE))
        __asm__ volatile("xgetbv" : "=a"(registers.saved_state) : "c"(0) : "edx");
    unsigned features = mk_x86_features(registers);
    unsigned vendor = 0;
    __get_cpuid_max(0, &vendor);
    if (vendor == signature_INTEL_ebx) features |= MK_CPU_INTEL;
#ifdef MK_SIMDE
    if (features & MK_CPU_AVX2)
        features |= MK_CPU_AVX_VNNI | MK_CPU_AVX512 | MK_CPU_AVX512_VNNI | MK_CPU_BF16 | MK_CPU_AMX;
#endif
    return features;
}
#elif defined(__aarch64__)
static unsigned detect(void) {
    struct mk_arm_extensions has = mk_arm_extensions();
    return (has.dotprod ? MK_CPU_DOTPROD : 0) | (has.i8mm ? MK_CPU_I8MM : 0) |
           (has.bf16 ? MK_CPU_BF16 : 0);
}
#else
static unsigned detect(void) { return 0; }
#endif

static unsigned detected;

static void detect_once(void) { detected = detect(); }

/* The answer is cached, because asking takes tens of microseconds in a virtual machine. */
unsigned mk_cpu_features(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, detect_once);
    return detected;
}

static bool permitted;

static void ask_once(void) { permitted = mk_request_tiles(); }

bool mk_may_use_amx(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, ask_once);
    return permitted;
}
