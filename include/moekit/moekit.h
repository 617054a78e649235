/* moekit: the Mixture-of-Experts layer. This header brings in checkpoints, layers, stages and the
 * cache. */
#ifndef MOEKIT_MOEKIT_H
#define MOEKIT_MOEKIT_H

#include <moekit/cache.h>
#include <moekit/model.h>
#include <moekit/resident.h>
#include <moekit/stages.h>

#endif
