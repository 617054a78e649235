/* Holds moekit's own declarations of an API against its real header, at compile time. */
#ifndef MK_TESTS_DECLARATIONS_H
#define MK_TESTS_DECLARATIONS_H

#define SAME_CONSTANT(name, value) _Static_assert((name) == (value), #name);
#define SAME_FUNCTION(result, name, ...)                                                           \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)), #name);

#endif
