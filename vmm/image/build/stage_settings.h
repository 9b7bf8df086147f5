/* The instructions that change only an image's config, or the build's variables. */
#pragma once

#include "vmm/image/build/dockerfile.h"
#include "vmm/image/build/expand.h"

#define SETTINGS_SIZE_MAX (512 * KIB)

/* What a stage has set so far. Each object is its own. */
struct stage_settings {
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
void stage_settings_init(struct stage_settings *settings, json_object *document,
                         json_object *arguments);
void stage_settings_free(struct stage_settings *settings);

/* Carries out any instruction but FROM, RUN, COPY and ADD. WORKDIR makes no folder here. The
 * expander's variables must be those of `settings`. */
MUST_CHECK int stage_settings_apply(struct stage_settings *settings,
                                    const struct instruction *instruction,
                                    const struct expander *expander,
                                    const struct argument_sources *sources, struct error *err);
/* Checks one expanded word, as stage_settings_apply() will. */
MUST_CHECK int stage_settings_check_word(enum instruction_kind kind, size_t index, const char *word,
                                         struct error *err);

/* The document's "config", borrowed. */
json_object *stage_settings_config(const struct stage_settings *settings);
const char *stage_settings_workdir(const struct stage_settings *settings);
/* SHELL's words and then `line`, for the caller to release. */
json_object *stage_settings_shell_command(const struct stage_settings *settings, const char *line);
/* NAME=VALUE for each argument that no ENV hides, for the caller to release. */
json_object *stage_settings_visible_arguments(const struct stage_settings *settings);
void stage_settings_add_history(struct stage_settings *settings, const char *text, bool has_layer);
