/* moekit: the Mixture-of-Experts layer. This header brings in checkpoints, layers, stages, the
 * cache and training.
 *
 * Include the others by name. All of them compile as C99 and as C++. */
#ifndef MOEKIT_MOEKIT_H
#define MOEKIT_MOEKIT_H

#include <moekit/cache.h>
#include <moekit/model.h>
#include <moekit/packed.h>
#include <moekit/resident.h>
#include <moekit/stages.h>
#include <moekit/train.h>
#include <moekit/version.h>

#endif
