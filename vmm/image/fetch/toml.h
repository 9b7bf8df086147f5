/*
 * The part of TOML that containerd's hosts.toml uses: tables, dotted and quoted keys, one-line
 * strings, booleans, arrays and inline tables. Debian has no TOML library for C.
 */
#pragma once

#include "vmm/base/json.h"

/* `text` ends with a NUL. Tables keep their order. An error names its line. */
MUST_CHECK json_object *toml_parse(const char *text, struct error *err);
