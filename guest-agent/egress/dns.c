#include "guest-agent/egress/dns.h"

#include <ctype.h>
#include <string.h>

#define LABEL_MAX 63
#define CLASS_INTERNET 1
#define TTL_SECONDS 30

/* Offsets in the header, and the bits of its two bytes of flags. */
enum {
    AT_FLAGS = 2,
    AT_STATUS = 3,
    AT_QUESTIONS = 4,
    AT_ANSWERS = 6,
};
#define IS_REPLY 0x80
#define OPCODE 0x78
#define WANTS_RECURSION 0x01
#define HAS_RECURSION 0x80

static uint16_t read16(const uint8_t *at)
{
    return (uint16_t)(at[0] << 8 | at[1]);
}

/* Returns the name's size in the message, or 0. The first name has nothing before it to point to,
 * so a compression pointer is malformed. */
static size_t read_name(const uint8_t *data, size_t size, char name[DNS_NAME_MAX])
{
    const size_t end = MIN(size, DNS_NAME_MAX);
    size_t length = 0;
    size_t at = 0;

    while (at < end && data[at] != 0) {
        const size_t label = data[at++];
        if (label > LABEL_MAX || label >= end - at)
            return 0;
        if (length > 0)
            name[length++] = '.';
        for (const size_t stop = at + label; at < stop; at++) {
            const bool is_usual = isalnum(data[at]) || data[at] == '-' || data[at] == '_';
            name[length++] = (char)(is_usual ? tolower(data[at]) : '?');
        }
    }
    return at < end ? at + 1 : 0;
}

/* Records after the question, such as EDNS options, are ignored. */
static enum dns_status read_question(const uint8_t *data, size_t size, struct dns_query *query)
{
    if (data[AT_FLAGS] & OPCODE)
        return DNS_NOT_IMPLEMENTED;
    const size_t name = read_name(data + DNS_HEADER_SIZE, size - DNS_HEADER_SIZE, query->name);
    const size_t end = DNS_HEADER_SIZE + name + 4;
    if (read16(data + AT_QUESTIONS) != 1 || name == 0 || end > size)
        return DNS_MALFORMED;
    query->start_size = end;
    query->type = read16(data + end - 4);
    return read16(data + end - 2) == CLASS_INTERNET ? DNS_OK : DNS_NOT_IMPLEMENTED;
}

bool dns_parse(const uint8_t *data, size_t size, struct dns_query *query)
{
    if (size < DNS_HEADER_SIZE || data[AT_FLAGS] & IS_REPLY)
        return false;
    *query = (struct dns_query){.start_size = DNS_HEADER_SIZE};
    query->status = read_question(data, size, query);
    memcpy(query->start, data, query->start_size);
    return true;
}

struct dns_reply dns_reply(const struct dns_query *query, enum dns_status status)
{
    struct dns_reply reply = {.size = query->start_size};

    memcpy(reply.data, query->start, query->start_size);
    memset(reply.data + AT_QUESTIONS, 0, DNS_HEADER_SIZE - AT_QUESTIONS);
    reply.data[AT_FLAGS] = IS_REPLY | (query->start[AT_FLAGS] & (OPCODE | WANTS_RECURSION));
    reply.data[AT_STATUS] = (uint8_t)(HAS_RECURSION | status);
    reply.data[AT_QUESTIONS + 1] = query->start_size > DNS_HEADER_SIZE;
    return reply;
}

struct dns_reply dns_reply_with(const struct dns_query *query, const void *value, size_t size)
{
    /* clang-format off */
    const uint8_t record[] = {0xc0, DNS_HEADER_SIZE, /* a pointer to the question's name */
                              (uint8_t)(query->type >> 8), (uint8_t)query->type,
                              0, CLASS_INTERNET,
                              0, 0, 0, TTL_SECONDS,
                              0, (uint8_t)size};
    /* clang-format on */
    struct dns_reply reply = dns_reply(query, DNS_OK);

    reply.data[AT_ANSWERS + 1] = 1;
    memcpy(mempcpy(reply.data + reply.size, record, sizeof(record)), value, size);
    reply.size += sizeof(record) + size;
    return reply;
}

struct dns_reply dns_reply_with_name(const struct dns_query *query, const char *name)
{
    uint8_t labels[DNS_NAME_MAX] = {0};
    const size_t length = strnlen(name, DNS_NAME_MAX - 2);

    /* Each label's length takes the place of the dot before it. */
    memcpy(labels + 1, name, length);
    for (size_t at = 0; at < length; at += labels[at] + 1U)
        labels[at] = (uint8_t)strcspn((const char *)labels + at + 1, ".");
    return dns_reply_with(query, labels, length + 2);
}
