/* Tells AddressSanitizer which parts of memory that moekit maps itself may be touched. Other builds
 * do not need the sanitizer's header, which is a separate package on many systems. */
#ifndef MK_BASE_SANITIZER_H
#define MK_BASE_SANITIZER_H

#if defined(__SANITIZE_ADDRESS__)
#define MK_ADDRESS_SANITIZER
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define MK_ADDRESS_SANITIZER
#endif
#endif

#ifdef MK_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#define MK_POISON(address, bytes) __asan_poison_memory_region(address, bytes)
#define MK_UNPOISON(address, bytes) __asan_unpoison_memory_region(address, bytes)
#else
#define MK_POISON(address, bytes) ((void)(address), (void)(bytes))
#define MK_UNPOISON(address, bytes) ((void)(address), (void)(bytes))
#endif

#endif
