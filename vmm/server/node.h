/*
 * A server's part in a cluster. With --node NAME, whatever it owns is called NAME-…, so that a
 * proxy can route by that and keep no state. The tag is no secret and grants nothing.
 */
#pragma once

#include "vmm/sandbox/request.h"

/* E2B's host names begin PORT-NAME-32DIGITS, and a label in DNS has at most 63 bytes. */
#define NODE_NAME_MAX 24
#define NODE_TAG_MAX (NODE_NAME_MAX + 1)

MUST_CHECK int node_check_name(const char *name, struct error *err);
/* Puts this node's tag, if it has one, before `text`, which has room for NODE_TAG_MAX more. */
void node_tag(char *text);
/* A history is one node's, so a task that moved would shed the rules that go by it. This fails if
 * the request's policy has such rules and its task is not tagged as this node's. */
MUST_CHECK int node_check_task(const struct sandbox_request *request, struct error *err);
