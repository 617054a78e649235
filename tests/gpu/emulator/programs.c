/* Takes the place of the library's CUDA binaries, so that the emulator needs no nvcc. */
#include "gpu/driver.h"

static const unsigned char bytes[] = "emulated";

#define PROGRAM(name)                                                                              \
    const struct mk_program mk_##name##_program = {bytes, bytes + sizeof bytes - 1}
PROGRAM(portable);
PROGRAM(pack);
PROGRAM(routing);
PROGRAM(gemv);
PROGRAM(mma);
PROGRAM(wgmma);
