#include "vmm/review/tally.h"

#include <stdarg.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/sandbox/spec.h"

void tally_add(struct tally *tally, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    SCOPED_FREE char *text = text_vformat(format, arguments);
    va_end(arguments);
    if (strlen(text) > TALLY_TEXT_MAX)
        memcpy(text + text_whole_size(text, TALLY_TEXT_MAX - strlen("...")), "...", sizeof("..."));
    tally->counts = tally->counts ?: json_new_object();
    tally->total++;
    const int64_t count = spec_number(tally->counts, text);
    if (count == 0 && json_object_object_length(tally->counts) == TALLY_TEXTS_MAX)
        tally->others++;
    else
        json_set_int(tally->counts, text, count + 1);
}

void tally_free(struct tally *tally)
{
    json_release(&tally->counts);
}
