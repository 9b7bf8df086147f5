#include "vmm/verify/token.h"

#include "vmm/base/base64.h"

/* The forms of a token: plain, and three in base64, one for each alignment within a 3-byte group.
 * In those, the first `skipped` bytes of TOKEN_PREFIX share a group with the preceding text, and
 * `start` encodes the next nine. */
static const struct form {
    const char *start;
    size_t skipped;
    bool encoded;
} forms[] = {
    {TOKEN_PREFIX, 0, false},
    {"bWF5Zmx5LXRv", 0, true},
    {"YXlmbHktdG9r", 1, true},
    {"eWZseS10b2tl", 2, true},
};

static bool read_token(const struct form *form, const char *text, size_t size, struct token *token)
{
    const size_t wanted = TOKEN_LENGTH - form->skipped;
    const size_t length = form->encoded ? (4 * wanted + 2) / 3 : wanted;
    SCOPED_BUFFER struct buffer decoded = {0};
    struct error ignored;

    if (size < length || (form->encoded && (base64_decode(&decoded, text, length, &ignored) < 0 ||
                                            decoded.size != wanted)))
        return false;
    *token = (struct token){TOKEN_PREFIX};
    memcpy(token->text + form->skipped, form->encoded ? decoded.data : text, wanted);
    return strspn(token->text + strlen(TOKEN_PREFIX), "0123456789abcdef") == TOKEN_DIGITS;
}

bool token_next(struct token_search *search, struct token *token)
{
    while (search->size > 0 && search->form < ARRAY_LEN(forms)) {
        const struct form *form = &forms[search->form];
        const char *at = memmem(search->data + search->offset, search->size - search->offset,
                                form->start, strlen(form->start));
        if (!at) {
            search->form++;
            search->offset = 0;
            continue;
        }
        const size_t before = (size_t)(at - search->data);
        search->offset = before + 1;
        if (read_token(form, at, search->size - before, token))
            return true;
    }
    return false;
}
