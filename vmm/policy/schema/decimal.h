/* Exact arithmetic on JSON numbers, as they are written. */
#pragma once

#include "vmm/base/document.h"

/* The most significant digits that a divisor may have. */
#define DECIMAL_DIVISOR_DIGITS 18

/* sign * digits * 10^exponent. The digits neither begin nor end with 0, and zero has none. */
struct decimal {
    int sign;
    int exponent;
    int count;
    char digits[DOCUMENT_NUMBER_MAX];
};

bool decimal_is_number(json_object *value);
/* `number` came from vmm/base/document.h, which bounds its length and exponent. */
void decimal_read(struct decimal *out, json_object *number);
/* Whether the number has a fraction or an exponent, and more digits than a double is sure to keep.
 */
bool decimal_may_round(const struct decimal *decimal, json_object *number);
/* The shortest decimal that reads as the same double. */
void decimal_read_rounded(struct decimal *out, json_object *number);

int decimal_compare(const struct decimal *a, const struct decimal *b);
bool decimal_is_multiple(const struct decimal *value, const struct decimal *divisor);
