/* Which x86 levels follow from what a CPU and its operating system report. */
#include "kernels/cpu.h"
#include "support.h"

/* Just the bits that the levels need, by Intel's manual. */
static const struct mk_x86_registers everything = {0x30001000, 0xC0030020, 0x800,
                                                   0x30,       0x600E6,    0x3400000};

enum { AVX512 = MK_CPU_AVX512 | MK_CPU_AVX512_VNNI | MK_CPU_BF16 | MK_CPU_AMX };
enum { ALL = MK_CPU_AVX2 | MK_CPU_AVX_VNNI | AVX512 };

static void each_missing_bit_takes_its_levels_away(void **state) {
    static const struct {
        struct mk_x86_registers missing;
        unsigned lost;
    } cases[] = {
        {{0}, 0},
        {{.leaf1_ecx = 1U << 12}, ALL},                /* FMA */
        {{.leaf1_ecx = 1U << 28}, ALL},                /* AVX */
        {{.leaf1_ecx = 1U << 29}, ALL},                /* F16C */
        {{.leaf7_ebx = 1U << 5}, ALL},                 /* AVX2 */
        {{.saved_state = 1U << 2}, ALL},               /* the upper halves of ymm */
        {{.leaf7_1_eax = 1U << 4}, MK_CPU_AVX_VNNI},   /* as on Zen 4 and Ice Lake */
        {{.leaf7_ecx = 1U << 11}, MK_CPU_AVX512_VNNI}, /* VNNI, as on Skylake */
        {{.leaf7_1_eax = 1U << 5}, MK_CPU_BF16},       /* as on Ice Lake */
        {{.leaf7_ebx = 1U << 16}, AVX512},             /* F */
        {{.leaf7_ebx = 1U << 17}, AVX512},             /* DQ */
        {{.leaf7_ebx = 1U << 30}, AVX512},             /* BW */
        {{.leaf7_ebx = 1U << 31}, AVX512},             /* VL */
        {{.saved_state = 1U << 5}, AVX512},            /* masks */
        {{.saved_state = 1U << 6}, AVX512},            /* the upper halves of zmm */
        {{.saved_state = 1U << 7}, AVX512},            /* zmm16 to zmm31 */
        {{.leaf7_edx = 1U << 22}, MK_CPU_AMX},         /* BF16 */
        {{.leaf7_edx = 1U << 24}, MK_CPU_AMX},         /* tiles */
        {{.leaf7_edx = 1U << 25}, MK_CPU_AMX},         /* int8 */
        {{.saved_state = 1U << 17}, MK_CPU_AMX},       /* the tiles' configuration */
        {{.saved_state = 1U << 18}, MK_CPU_AMX},       /* their data */
    };
    for (int i = 0; i < MK_COUNT(cases); i++) {
        struct mk_x86_registers missing = cases[i].missing;
        struct mk_x86_registers registers = {everything.leaf1_ecx & ~missing.leaf1_ecx,
                                             everything.leaf7_ebx & ~missing.leaf7_ebx,
                                             everything.leaf7_ecx & ~missing.leaf7_ecx,
                                             everything.leaf7_1_eax & ~missing.leaf7_1_eax,
                                             everything.saved_state & ~missing.saved_state,
                                             everything.leaf7_edx & ~missing.leaf7_edx};
        assert_int_equal(mk_x86_features(registers), ALL & ~cases[i].lost);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {TEST(each_missing_bit_takes_its_levels_away)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
