/*
 * What every fuzz target has. A target is NAME_fuzz.c, which defines the three functions below,
 * and a line in rules.mk. Beside its own checks, no input may leak memory or a descriptor.
 */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "vmm/base/error.h"

/* For a target's own loops, which would only slow libFuzzer and mislead it. */
#ifdef __clang__
#define UNTRACED __attribute__((no_sanitize("coverage")))
#else
#define UNTRACED
#endif

struct input {
    const uint8_t *data;
    size_t size;
};

/* Called once, first. A target may leave it out. */
void fuzz_set_up(void);
/* Returns whether the code under test accepted the input. */
bool fuzz_one(struct input *input);
/* Makes the first inputs. Each must be accepted, which shows that the target gets somewhere. */
void fuzz_seed(void);

/* The next `width` bytes, as a little-endian number. Past the end there are zeros. */
uint64_t take(struct input *input, size_t width);
#define take8(input) ((uint8_t)take(input, 1))
#define take16(input) ((uint16_t)take(input, 2))
#define take32(input) ((uint32_t)take(input, 4))
void take_copy(struct input *input, void *data, size_t size);
/* Fewer bytes at the end. */
struct input take_bytes(struct input *input, size_t size);
/* Up to the next NUL, which is dropped. */
struct input take_text(struct input *input);

/* These add to a seed, and seed_end() stores it. */
void seed_bytes(const void *data, size_t size);
void seed_number(uint64_t number, size_t width);
/* JSON that is written with ' for ". */
void seed_json(const char *text);
void seed_end(void);

#define require(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
_Noreturn void fuzz_fail(const char *file, int line, const char *condition);

/* Checks that `err`, which began as zeros, is one safe line with a code: `code`, unless that is
 * NULL. Returns false. */
bool refused(const struct error *err, enum error_code code);

int memory_file(void);
/* Makes these bytes all that the file holds. */
void fill_file(int fd, const void *data, size_t size);
/* A socket that yields these bytes and then ends. `*peer` takes what is written to it. */
int socket_holding(struct input bytes, int *peer);
