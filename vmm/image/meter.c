#include "vmm/image/meter.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/macros.h"

#define BAR_WIDTH 20

struct meter_size meter_format_size(uint64_t bytes)
{
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB"};
    struct meter_size size;
    double value = (double)bytes / 1024;
    size_t unit = 0;

    for (; value >= 1024 && unit + 1 < ARRAY_LEN(units); unit++)
        value /= 1024;
    snprintf(size.text, sizeof(size.text), "%.1f %s", value, units[unit]);
    return size;
}

void meter_start(struct meter *meter, const char *verb, const char *subject)
{
    const char *terminal = getenv("TERM");

    if (!isatty(STDERR_FILENO) || (terminal && strcmp(terminal, "dumb") == 0))
        return;
    *meter = (struct meter){.verb = verb, .subject = subject};
    meter_show(meter, 0, 0);
    meter->next_draw = 0;
}

static void format_figures(char *text, size_t size, uint64_t done, uint64_t total)
{
    char bar[BAR_WIDTH + 1] = "";

    if (total == 0) {
        snprintf(text, size, " %s", done ? meter_format_size(done).text : "");
        return;
    }
    double share = (double)MIN(done, total) / (double)total;
    memset(bar, '#', (size_t)(share * BAR_WIDTH));
    snprintf(text, size, " [%-*s] %3d%% of %s", BAR_WIDTH, bar, (int)(share * 100),
             meter_format_size(total).text);
}

void meter_show(struct meter *meter, uint64_t done, uint64_t total)
{
    struct winsize window = {0};
    char figures[96];
    char line[256];

    if (!meter->verb || (clock_now() < meter->next_draw && done != total))
        return;
    meter->next_draw = clock_now() + 100 * MILLISECOND;
    meter->drawn = true;

    /* A line that wrapped could not be drawn over. The name is cut first. */
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    int width = (window.ws_col ? MIN(window.ws_col, 200) : 80) - 1;
    format_figures(figures, sizeof(figures), done, total);
    int room = width - (int)(strlen("mayfly:  ") + strlen(meter->verb) + strlen(figures));
    snprintf(line, sizeof(line), "mayfly: %s %.*s%s", meter->verb, MAX(room, 0), meter->subject,
             figures);
    fprintf(stderr, "\r%.*s\033[K", width, line);
}

void meter_clear(struct meter *meter)
{
    if (meter->drawn)
        fputs("\r\033[K", stderr);
    meter->drawn = false;
}
