#include <moekit/base.h>

const char *moekit_version(void) { return MK_VERSION; }
