/* The guest resolver's DNS parser. Every query gets a reply that is no reply to itself, has its id,
 * and repeats a question that reads the same again. */
#include "guest-agent/egress/dns.h"
#include "tests/fuzz/fuzz.h"

bool fuzz_one(struct input *input)
{
    struct dns_query query;
    struct dns_query again;

    if (!dns_parse(input->data, input->size, &query))
        return false;
    struct dns_reply reply = dns_reply(&query, query.status);
    require(reply.size <= input->size && !memcmp(reply.data, input->data, 2));
    require(!dns_parse(reply.data, reply.size, &again));
    if (query.status != DNS_OK)
        return false;
    require(strspn(query.name, "abcdefghijklmnopqrstuvwxyz0123456789-_.?") == strlen(query.name));
    require(!strstr(query.name, "..") && *query.name != '.');

    reply = dns_reply_with_name(&query, query.name);
    reply.data[2] = 0;
    require(reply.size <= sizeof(reply.data) && dns_parse(reply.data, reply.size, &again));
    require(again.status == DNS_OK && again.type == query.type && !strcmp(again.name, query.name));
    return true;
}

void fuzz_seed(void)
{
    static const char with_edns[] = "\0\7\1\0\0\1\0\0\0\0\0\1\3Www\7example\3org\0\0\1\0\1"
                                    "\0\0\x29\4\xd0\0\0\0\0\0\0";

    seed_bytes(with_edns, sizeof(with_edns) - 1);
    seed_end();
}
