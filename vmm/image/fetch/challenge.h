/* The WWW-Authenticate header (RFC 9110, 11.6.1). */
#pragma once

#include <stdbool.h>

#define CHALLENGE_VALUE_MAX 2048

/* Parameters are those of the Bearer challenge; absent or overlong ones are empty. */
struct challenge {
    bool basic;
    bool bearer;
    char realm[CHALLENGE_VALUE_MAX];
    char service[CHALLENGE_VALUE_MAX];
};

/* Adds what one header offers. */
void challenge_parse(struct challenge *challenge, const char *header);
