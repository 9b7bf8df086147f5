#include "vmm/sandbox/cell_language.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "vmm/sandbox/control.h"

const char *const cell_built_in_languages[] = {"python", "bash", "javascript", "typescript", NULL};

static const struct {
    const char *alias;
    const char *language;
} aliases[] = {
    {"", "python"},    {"py", "python"},     {"python3", "python"},  {"sh", "bash"},
    {"shell", "bash"}, {"js", "javascript"}, {"node", "javascript"}, {"ts", "typescript"},
};

int cell_language_read(const char *given, char language[CELL_LANGUAGE_SIZE], struct error *err)
{
    const size_t size = given ? strlen(given) : 0;
    bool valid = size < CELL_LANGUAGE_SIZE;

    for (size_t i = 0; valid && i < size; i++) {
        const unsigned char letter = (unsigned char)given[i];

        valid = isalnum(letter) || (i > 0 && strchr("+#-._", letter));
        language[i] = (char)tolower(letter);
    }
    if (!valid)
        return fail(err, ERROR_BAD_REQUEST,
                    "'%.40s' is not a language's name, which is a letter or a digit and then up to "
                    "%d more of those or of + # - . _",
                    given, CELL_LANGUAGE_SIZE - 2);
    language[size] = '\0';
    for (size_t i = 0; i < ARRAY_LEN(aliases); i++) {
        if (!strcmp(language, aliases[i].alias))
            snprintf(language, CELL_LANGUAGE_SIZE, "%s", aliases[i].language);
    }
    return 0;
}

void cell_language_default_context(const char *language, char id[CELL_CONTEXT_SIZE])
{
    if (!strcmp(language, "python"))
        snprintf(id, CELL_CONTEXT_SIZE, DEFAULT_CONTEXT);
    else
        snprintf(id, CELL_CONTEXT_SIZE, DEFAULT_CONTEXT "-%s", language);
}
