#include "vmm/image/fetch/challenge.h"

#include <string.h>

#define SPACE " \t"

static bool is_word(const char *text, size_t length, const char *word)
{
    return length == strlen(word) && strncasecmp(text, word, length) == 0;
}

/* Copies a token or a quoted string, and returns what follows it. */
static const char *take_value(const char *at, char value[CHALLENGE_VALUE_MAX])
{
    bool quoted = *at == '"';
    size_t length = 0;

    for (at += quoted; *at && !strchr(quoted ? "\"" : "," SPACE, *at); at++, length++) {
        if (quoted && *at == '\\' && at[1])
            at++;
        if (length < CHALLENGE_VALUE_MAX)
            value[length] = *at;
    }
    value[length < CHALLENGE_VALUE_MAX ? length : 0] = '\0';
    return at + (quoted && *at);
}

void challenge_parse(struct challenge *challenge, const char *header)
{
    bool in_bearer = false;

    while (*(header += strspn(header, "," SPACE))) {
        const char *word = header;
        size_t length = strcspn(word, "=," SPACE);
        char ignored[CHALLENGE_VALUE_MAX];
        char *value = ignored;

        header += length + strspn(word + length, SPACE);
        if (*header != '=') {
            in_bearer = is_word(word, length, "Bearer");
            challenge->bearer |= in_bearer;
            challenge->basic |= is_word(word, length, "Basic");
            continue;
        }
        if (in_bearer && is_word(word, length, "realm"))
            value = challenge->realm;
        else if (in_bearer && is_word(word, length, "service"))
            value = challenge->service;
        header = take_value(header + 1 + strspn(header + 1, SPACE), value);
    }
}
