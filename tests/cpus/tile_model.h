/* A software model of the AMX instructions that the kernels use, after Intel's manual. Each thread
 * has its own tiles. Where the CPU would fault, the model aborts.
 *
 * To compare it with Bochs 3.0, correct three things there: the encoding of sttilecfg, the order
 * of its fields, and the sign extension in the int8 products. Bochs lacks XFD, so Linux does not
 * enable AMX in it. */
#ifndef MK_TESTS_TILE_MODEL_H
#define MK_TESTS_TILE_MODEL_H

#include <stdbool.h>
#include <stdint.h>

/* Stands for mk_request_tiles(). As Linux does, it refuses if the signal stack is too small. */
bool model_request_tiles(void);

void model_ldtilecfg(const void *config);
void model_sttilecfg(void *config);
void model_tilerelease(void);
void model_tilezero(int tile);
void model_tileloadd(int tile, const void *from, int64_t stride);
void model_tilestored(int tile, void *to, int64_t stride);
void model_tdpbssd(int sums, int left, int right);
void model_tdpbsud(int sums, int left, int right);
void model_tdpbf16ps(int sums, int left, int right);

/* These take the place of the assembly in kernels/x86/tiles.h. */
#ifdef MK_SIMDE
#define MK_LOAD_CONFIG(config) model_ldtilecfg(config)
#define MK_STORE_CONFIG(config) model_sttilecfg(config)
#define MK_RELEASE_TILES() model_tilerelease()
#define MK_ZERO_TILE(tile) model_tilezero(tile)
#define MK_LOAD_TILE(name, tile, from, stride) model_tileloadd(tile, from, stride)
#define MK_STORE_TILE(tile, to) model_tilestored(tile, to, MK_LINE)
#define MK_MULTIPLY_TILES(name, sums, x, weights) model_##name(sums, x, weights)
#endif

#endif
