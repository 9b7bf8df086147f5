/* The linker puts each __wrap_NAME in the place of NAME, in mayfly-serve only (see rules.mk). */
#pragma once

#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)
