#include "vmm/base/calendar.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#define DAY (86400 * SECOND)

static int days_in_month(int year, int month)
{
    static const int days[] = {31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31};

    return days[month] + (month == 1 && year % 4 == 0 && (year % 100 != 0 || year % 400 == 0));
}

/* By hand, because gmtime() reads the time zone file on first use. */
struct calendar_text calendar_format(int64_t time)
{
    struct calendar_text out;
    int64_t since = time > 0 ? time : 0;
    unsigned milliseconds = (unsigned)(since % DAY / MILLISECOND);
    int day = (int)(since / DAY);
    int year = 1970;
    int month = 0;

    while (day >= days_in_month(year, month)) {
        day -= days_in_month(year, month);
        month = (month + 1) % 12;
        year += month == 0;
    }
    snprintf(out.text, sizeof(out.text), "%04hu-%02hhu-%02hhuT%02hhu:%02u:%02u.%03uZ",
             (unsigned short)year, (unsigned char)(month + 1), (unsigned char)(day + 1),
             (unsigned char)(milliseconds / 3600000), milliseconds / 60000 % 60,
             milliseconds / 1000 % 60, milliseconds % 1000);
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
    if (!at || *at || parts.tm_year < 70 || parts.tm_year > 360 ||
        parts.tm_mday > days_in_month(1900 + parts.tm_year, parts.tm_mon))
        return false;
    int64_t seconds = parts.tm_hour * 3600 + parts.tm_min * 60 + parts.tm_sec - parts.tm_gmtoff;
    int64_t days = parts.tm_mday - 1;
    for (int month = 0; month < (parts.tm_year - 70) * 12 + parts.tm_mon; month++)
        days += days_in_month(1970 + month / 12, month % 12);
    *time = days * DAY + seconds * SECOND + fraction;
    return true;
}
