#include "vmm/base/env_file.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pasted.h"
#include "vmm/base/unicode.h"

void env_files_free(struct env_files *files)
{
    buffer_free(&files->variables);
    free(files->merged);
}

static bool is_text(const char *line, size_t size)
{
    uint32_t point;

    for (size_t length; size > 0; line += length, size -= length) {
        if (!(length = unicode_decode(line, size, &point)) || point == 0)
            return false;
    }
    return true;
}

static bool is_secret(const char *name, const char *const *secrets)
{
    for (; secrets && *secrets; secrets++) {
        if (!strncmp(*secrets, name, strlen(name)) && (*secrets)[strlen(name)] == '@')
            return true;
    }
    return !strcmp(name, "MAYFLY_API_KEY");
}

/* `line` has `size` bytes, followed by a NUL. */
static int read_line(struct env_files *files, char *line, size_t size, bool inherit,
                     const char *const *secrets, struct error *err)
{
    size_t trimmed = size;
    char *name = line + (pasted_trim(line, &trimmed) - line);

    if (trimmed == 0 || *name == '#')
        return 0;
    if (!is_text(line, size))
        return fail(err, ERROR_BAD_USAGE, "it is not text: save the file as UTF-8");
    char *equals = strchr(name, '=');
    *(equals ? equals : name + trimmed) = '\0';
    if (!*name || strpbrk(name, " \t"))
        return fail(err, ERROR_BAD_USAGE,
                    "the name is empty or has a space: write NAME=VALUE, without 'export'");
    if (!equals && !inherit)
        return fail(err, ERROR_BAD_USAGE,
                    "under a policy no variable is taken from the host: write NAME=VALUE");
    if (!equals && is_secret(name, secrets))
        return fail(err, ERROR_BAD_USAGE, "it would show the guest a secret: remove the line");
    const char *value = equals ? equals + 1 : getenv(name);
    if (!value)
        return 0;
    buffer_printf(&files->variables, "%s=%s%c", name, value, '\0');
    files->count++;
    return 0;
}

int env_files_read(struct env_files *files, int fd, const char *path, bool inherit,
                   const char *const *secrets, struct error *err)
{
    SCOPED_BUFFER struct buffer bytes = {0};
    SCOPED_BUFFER struct buffer text = {0};

    if (buffer_read_fd(&bytes, fd, path, ENV_FILES_MAX, err) < 0)
        return -1;
    files->bytes_read += bytes.size;
    if (files->bytes_read > ENV_FILES_MAX)
        return fail(err, ERROR_TOO_LARGE, "with %s, the files of --env-file hold over %dK together",
                    path, (int)(ENV_FILES_MAX / KIB));
    if (unicode_append_file(&text, bytes.data, bytes.size, err) < 0)
        return fail_within(err, "%s", path);
    for (size_t start = 0, end, number = 1; start < text.size; start = end + 1, number++) {
        for (end = start; end < text.size && text.data[end] != '\n' && text.data[end] != '\r';)
            end++;
        const bool is_crlf = text.data[end] == '\r' && text.data[end + 1] == '\n';
        text.data[end] = '\0';
        if (read_line(files, text.data + start, end - start, inherit, secrets, err) < 0)
            return fail_within(err, "%s, line %zu", path, number);
        end += is_crlf;
    }
    return 0;
}

const char *const *env_files_merge(struct env_files *files, const char *const *later)
{
    const char *variable = files->variables.data;
    size_t count = 0;

    while (later && later[count])
        count++;
    files->merged = memory_new(files->count + count + 1, sizeof(*files->merged));
    for (size_t i = 0; i < files->count; i++, variable += strlen(variable) + 1)
        files->merged[i] = variable;
    for (size_t i = 0; i < count; i++)
        files->merged[files->count + i] = later[i];
    return files->merged;
}
