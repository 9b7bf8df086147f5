#include "vmm/policy/schema/decimal.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

bool decimal_is_number(json_object *value)
{
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

static void read_text(struct decimal *out, const char *text)
{
    bool in_fraction = false;

    out->sign = *text == '-' ? -1 : 1;
    out->exponent = out->count = 0;
    for (text += *text == '-'; *text && *text != 'e' && *text != 'E'; text++) {
        if (*text == '.') {
            in_fraction = true;
            continue;
        }
        out->exponent -= in_fraction;
        if ((*text != '0' || out->count > 0) && out->count < DOCUMENT_NUMBER_MAX)
            out->digits[out->count++] = *text;
    }
    for (; out->count > 0 && out->digits[out->count - 1] == '0'; out->count--)
        out->exponent++;
    if (out->count == 0)
        out->sign = out->exponent = 0;
    else if (*text)
        out->exponent += (int)strtol(text + 1, NULL, 10);
}

/* json-c keeps a double's text as its user data. json_object_get_string() is avoided because it
 * writes to the value, which threads share. */
static const char *written_form(json_object *number)
{
    return json_object_is_type(number, json_type_double) ? json_object_get_userdata(number) : NULL;
}

void decimal_read(struct decimal *out, json_object *number)
{
    const char *text = written_form(number);
    char whole[32];

    if (!text)
        snprintf(whole, sizeof(whole), "%" PRId64, json_object_get_int64(number));
    read_text(out, text ? text : whole);
}

bool decimal_may_round(const struct decimal *decimal, json_object *number)
{
    const char *text = written_form(number);

    return text && strpbrk(text, ".eE") &&
           (decimal->count > DBL_DIG || decimal->exponent < DBL_MIN_10_EXP);
}

void decimal_read_rounded(struct decimal *out, json_object *number)
{
    double value = json_object_get_double(number);
    char text[32];

    for (int digits = DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof(text), "%.*e", digits - 1, value);
        if (strtod(text, NULL) == value)
            break;
    }
    read_text(out, text);
}

int decimal_compare(const struct decimal *a, const struct decimal *b)
{
    if (a->sign != b->sign)
        return a->sign - b->sign;
    int order = (a->count + a->exponent) - (b->count + b->exponent);
    if (order == 0)
        order = memcmp(a->digits, b->digits, (size_t)MIN(a->count, b->count));
    return a->sign * (order != 0 ? order : a->count - b->count);
}

bool decimal_is_multiple(const struct decimal *value, const struct decimal *divisor)
{
    uint64_t modulus = 0;
    uint64_t rest = 0;

    if (value->sign == 0)
        return true;
    for (int i = 0; i < divisor->count; i++)
        modulus = modulus * 10 + (uint64_t)(divisor->digits[i] - '0');
    /* The value's digits do not end in 0, so they cannot make up for a smaller exponent. */
    if (modulus == 0 || value->exponent < divisor->exponent)
        return false;
    for (int i = 0; i < value->count; i++)
        rest = (rest * 10 + (uint64_t)(value->digits[i] - '0')) % modulus;
    /* The modulus has fewer than 64 factors of 2 or 5, so further zeros change nothing. */
    for (int i = MIN(value->exponent - divisor->exponent, 64); i > 0 && rest != 0; i--)
        rest = rest * 10 % modulus;
    return rest == 0;
}
