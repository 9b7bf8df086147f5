/* The instructions that change only an image's config, or the build's variables. */
#pragma once

#include "vmm/image/build/dockerfile.h"
#include "vmm/image/build/expand.h"

#define SETTINGS_SIZE_MAX (512 * KIB)

/* What a stage has set so far. Each object is its own. */
struct settings {
    json_object *document;  /* as image_config() gives it */
    json_object *arguments; /* the values that ARG has declared, by name */
    json_object *variables; /* those, and ENV's over them */
    bool has_own_cmd;       /* so ENTRYPOINT does not clear it */
};

/* Where ARG finds values. Both are by name, and borrowed. */
struct argument_sources {
    json_object *given;  /* by the caller */
    json_object *global; /* declared before the first FROM, or predefined; may be NULL */
};

/* Takes `document`, which may be hostile. `arguments` is copied, and may be NULL. */
void settings_init(struct settings *settings, json_object *document, json_object *arguments);
void settings_free(struct settings *settings);
#define SCOPED_SETTINGS SCOPED(settings_free)

/* Carries out any instruction but FROM, RUN, COPY and ADD. WORKDIR makes no folder here. The
 * expander's variables must be those of `settings`. */
MUST_CHECK int settings_apply(struct settings *settings, const struct instruction *instruction,
                              const struct expander *expander,
                              const struct argument_sources *sources, struct error *err);
/* Checks one expanded word, as settings_apply() will. */
MUST_CHECK int settings_check_word(enum instruction_kind kind, size_t index, const char *word,
                                   struct error *err);

/* The document's "config", borrowed. */
json_object *settings_config(const struct settings *settings);
const char *settings_workdir(const struct settings *settings);
/* SHELL's words and then `line`, for the caller to release. */
json_object *settings_shell_command(const struct settings *settings, const char *line);
/* NAME=VALUE for each argument that no ENV hides, for the caller to release. */
json_object *settings_visible_arguments(const struct settings *settings);
void settings_add_history(struct settings *settings, const char *text, bool has_layer);
