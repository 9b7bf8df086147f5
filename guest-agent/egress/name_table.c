#include "guest-agent/egress/name_table.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <string.h>

#include "guest-agent/egress/dns.h"
#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/relay.h"

static uint32_t first_address(void)
{
    return ntohl(inet_addr(RELAY_ADDRESS)) + 1;
}

static void add(struct name_table *names, const char *name)
{
    json_set_int(names->numbers, name, (int64_t)json_length(names->list));
    json_append_text(names->list, name);
}

int name_table_open(struct name_table *names, const char *path, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    *names = (struct name_table){open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0644),
                                 json_new_array(), json_new_object()};
    if (names->file < 0)
        return fail_errno(err, "cannot open %s", path);
    if (buffer_read_fd(&text, names->file, path, (size_t)NAME_TABLE_MAX * DNS_NAME_MAX, err) < 0)
        return -1;
    for (char *rest = text.data; rest && *rest;)
        add(names, strsep(&rest, "\n"));
    return 0;
}

bool name_table_address(struct name_table *names, const char *name, struct in_addr *address)
{
    int64_t number;

    if (!json_get_int(names->numbers, name, 0, NAME_TABLE_MAX, &number)) {
        SCOPED_FREE char *line = text_format("%s\n", name);
        number = (int64_t)json_length(names->list);
        if (number >= NAME_TABLE_MAX || fd_write_all(names->file, line, strlen(line)) < 0)
            return false;
        add(names, name);
    }
    address->s_addr = htonl(first_address() + (uint32_t)number);
    return true;
}

const char *name_table_find(const struct name_table *names, struct in_addr address)
{
    const uint32_t number = ntohl(address.s_addr) - first_address();

    return json_text(json_object_array_get_idx(names->list, number));
}
