/* moekit: the Mixture-of-Experts layer. This header brings in checkpoints, layers and stages. */
#ifndef MOEKIT_MOEKIT_H
#define MOEKIT_MOEKIT_H

#include <moekit/model.h>
#include <moekit/stages.h>

#endif
