/*
 * A server as one node of a cluster. With --node NAME, the id of whatever it owns begins with the
 * tag "NAME-", so that a proxy can route by id and keep no state. The tag is no secret and grants
 * nothing.
 */
#pragma once

#include "vmm/sandbox/request.h"

/* E2B's host names begin PORT-NAME-32DIGITS, and a label in DNS has at most 63 bytes. */
#define NODE_NAME_MAX 24
#define NODE_TAG_MAX (NODE_NAME_MAX + 1)

MUST_CHECK int node_check_name(const char *name, struct error *err);
/* Puts this node's tag, if it has one, before `text`, which has room for NODE_TAG_MAX more. */
void node_tag(char *text);
/* Only one node has a task's history, so a task that moved to another would escape the rules that
 * depend on it. Fails if the request's policy has such rules and its task lacks this node's tag. */
MUST_CHECK int node_check_task(const struct sandbox_request *request, struct error *err);
