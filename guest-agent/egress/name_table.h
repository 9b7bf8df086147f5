/* The addresses that the resolver has given to names. A name keeps its address for as long as the
 * guest's memory lasts, since programs remember addresses across a pause or a fork. */
#pragma once

#include <netinet/in.h>

#include "vmm/base/json.h"

#define NAME_TABLE_MAX 65536

struct name_table {
    int file; /* a name on each line, for the next relay */
    json_object *list;
    json_object *numbers; /* each name's index in `list` */
};

MUST_CHECK int name_table_open(struct name_table *names, const char *path, struct error *err);

/* Gives the name an address if it has none. Returns false if there is no room. */
MUST_CHECK bool name_table_address(struct name_table *names, const char *name,
                                   struct in_addr *address);
/* The name that has this address, or NULL. */
const char *name_table_find(const struct name_table *names, struct in_addr address);
