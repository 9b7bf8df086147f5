/*
 * The library parses a head in place, and writes a NUL over each separator. So if nothing was cut,
 * only separators lie between one of its strings and the next.
 */
#include "vmm/server/head_check.h"

#include <stdint.h>
#include <string.h>

#include "vmm/base/memory.h"

#define SEPARATOR 1 /* a space, or the colon after a name */
#define LINE_END 2

static _Thread_local struct {
    const char *text; /* since decoded in place, so only its address is useful */
    size_t size;
    bool encodes_nul;
    char *copy;
} noted_target;

struct scan {
    const char *head;
    size_t size;
    size_t done;
    bool whole;
};

void *head_note_target(void *unused, const char *target, struct MHD_Connection *client)
{
    (void)unused;
    (void)client;
    free(noted_target.copy);
    noted_target.copy = text_copy(target);
    noted_target.text = target;
    noted_target.size = target ? strlen(target) : 0;
    noted_target.encodes_nul = target && strstr(target, "%00");
    return NULL;
}

char *head_take_target(void)
{
    return TAKE(noted_target.copy);
}

/* Moves past the next string, and checks the gap before it. */
static void scan_string(struct scan *scan, const char *text, size_t size, size_t nuls_max)
{
    const size_t start = (uintptr_t)text - (uintptr_t)scan->head;
    size_t nuls = 0;

    /* A folded header is joined elsewhere in memory. */
    scan->whole &= start >= scan->done && start <= scan->size;
    for (size_t at = scan->done; scan->whole && at < start; at++) {
        nuls += scan->head[at] == '\0';
        scan->whole = nuls <= nuls_max && (!scan->head[at] || strchr(" \t\r\n", scan->head[at]));
    }
    scan->done = start + size;
}

static enum MHD_Result scan_header(void *scan, enum MHD_ValueKind kind, const char *name,
                                   const char *value)
{
    (void)kind;
    scan_string(scan, name, strlen(name), LINE_END);
    scan_string(scan, value, value ? strlen(value) : 0, SEPARATOR);
    return MHD_YES;
}

bool head_is_whole(struct MHD_Connection *client, const char *method, const char *version)
{
    const union MHD_ConnectionInfo *info =
        MHD_get_connection_info(client, MHD_CONNECTION_INFO_REQUEST_HEADER_SIZE);
    struct scan scan = {method, info ? info->header_size : 0, strlen(method),
                        .whole = !noted_target.encodes_nul};

    scan_string(&scan, noted_target.text, noted_target.size, SEPARATOR);
    scan_string(&scan, version, strlen(version), SEPARATOR);
    MHD_get_connection_values(client, MHD_HEADER_KIND, scan_header, &scan);
    scan_string(&scan, method + scan.size, 0, LINE_END + LINE_END);
    return scan.whole;
}
