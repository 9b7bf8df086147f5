/* Dates and times (RFC 3339, 5.6), and durations (ISO 8601). Each take_ function moves *at past
 * what it has read. */
#include <string.h>

#include "vmm/policy/schema/formats.h"

#define MINUTES_PER_DAY (24 * 60)

static bool take_one_of(const char **at, const char *characters)
{
    if (!**at || !strchr(characters, **at))
        return false;
    ++*at;
    return true;
}

/* Exactly that many digits, whose value is at most `max`. */
static bool take_number(const char **at, int digits, int max, int *number)
{
    for (*number = 0; digits > 0; digits--, ++*at) {
        if (**at < '0' || **at > '9')
            return false;
        *number = *number * 10 + (**at - '0');
    }
    return *number <= max;
}

static bool take_digits(const char **at)
{
    const size_t count = strspn(*at, FORMAT_DIGITS);

    *at += count;
    return count > 0;
}

static int days_in(int year, int month)
{
    static const int days[] = {31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31};
    const bool is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);

    return days[month - 1] + (month == 2 && is_leap);
}

static bool take_date(const char **at)
{
    int year;
    int month;
    int day;

    return take_number(at, 4, 9999, &year) && take_one_of(at, "-") &&
           take_number(at, 2, 12, &month) && month > 0 && take_one_of(at, "-") &&
           take_number(at, 2, days_in(year, month), &day) && day > 0;
}

/* HH:MM, as a number of minutes. */
static bool take_clock(const char **at, int *minutes)
{
    int hours;

    if (!take_number(at, 2, 23, &hours) || !take_one_of(at, ":") ||
        !take_number(at, 2, 59, minutes))
        return false;
    *minutes += 60 * hours;
    return true;
}

bool format_is_date(const char *text)
{
    return take_date(&text) && !*text;
}

/* The zone may be left out, as Python does for a naive time. */
bool format_is_time(const char *text)
{
    int minutes;
    int seconds;
    int offset = 0;

    if (!take_clock(&text, &minutes) || !take_one_of(&text, ":") ||
        !take_number(&text, 2, 60, &seconds) || (take_one_of(&text, ".") && !take_digits(&text)))
        return false;
    const int sign = *text == '-' ? -1 : 1;
    if (!take_one_of(&text, "Zz") && take_one_of(&text, "+-") && !take_clock(&text, &offset))
        return false;
    /* A leap second comes only in the last minute of a day in UTC. */
    const int utc = (minutes - sign * offset + MINUTES_PER_DAY) % MINUTES_PER_DAY;
    return !*text && (seconds < 60 || utc == MINUTES_PER_DAY - 1);
}

bool format_is_date_time(const char *text)
{
    return take_date(&text) && take_one_of(&text, "Tt ") && format_is_time(text);
}

/* Numbers, each with one of `units`, in their order. Returns whether there was any. */
static bool take_amounts(const char **at, const char *units)
{
    const char *const start = *at;

    for (; *units; units++) {
        const char *end = *at;
        if (take_digits(&end) && (*units != 'S' || !take_one_of(&end, ".") || take_digits(&end)) &&
            *end == *units)
            *at = end + 1;
    }
    return *at > start;
}

/* Also accepts what Pydantic writes beyond RFC 3339: a sign, a fraction, a skipped unit. */
bool format_is_duration(const char *text)
{
    take_one_of(&text, "-");
    if (!take_one_of(&text, "P"))
        return false;
    if (take_amounts(&text, "W"))
        return !*text;
    const bool has_days = take_amounts(&text, "YMD");
    return (take_one_of(&text, "T") ? take_amounts(&text, "HMS") : has_days) && !*text;
}
