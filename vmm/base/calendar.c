#include "vmm/base/calendar.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/macros.h"

struct calendar_text calendar_format(int64_t time)
{
    const int64_t since = MAX(time, 0);
    const time_t seconds = since / SECOND;
    struct calendar_text out;
    struct tm parts;

    const size_t size = strftime(out.text, sizeof(out.text), "%FT%T", gmtime_r(&seconds, &parts));
    snprintf(out.text + size, sizeof(out.text) - size, ".%03dZ",
             (int)(since % SECOND / MILLISECOND));
    return out;
}

/* Reads what follows the date. Returns the rest of the text, or NULL. */
static const char *parse_time_of_day(const char *at, struct tm *parts, int64_t *fraction)
{
    at = strchr("Tt ", *at) ? strptime(at + 1, "%H:%M", parts) : NULL;
    if (at && *at == ':')
        at = strptime(at, ":%S", parts);
    if (at && *at == '.') {
        for (int64_t scale = SECOND / 10; isdigit((unsigned char)*++at); scale /= 10)
            *fraction += (*at - '0') * scale;
    }
    return at && *at ? strptime(at, "%z", parts) : at;
}

bool calendar_parse(const char *text, int64_t *time)
{
    struct tm parts = {0};
    int64_t fraction = 0;
    const char *at = strptime(text, "%Y-%m-%d", &parts);

    if (at && *at)
        at = parse_time_of_day(at, &parts, &fraction);
    if (!at || *at || parts.tm_year < 70 || parts.tm_year > 360)
        return false;
    /* timegm() turns a day that the month lacks into one of the next month. */
    struct tm day = {.tm_year = parts.tm_year, .tm_mon = parts.tm_mon, .tm_mday = parts.tm_mday};
    const int64_t midnight = timegm(&day);
    if (day.tm_mon != parts.tm_mon)
        return false;
    const int64_t seconds =
        parts.tm_hour * 3600 + parts.tm_min * 60 + parts.tm_sec - parts.tm_gmtoff;
    *time = (midnight + seconds) * SECOND + fraction;
    return true;
}
