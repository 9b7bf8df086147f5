/* The database is an SQLite file with one table, which has a column for each PKCS #11 attribute. It
 * is only ever read, so two pages are enough: the schema, and the rows. SQLite's "Database File
 * Format" describes them. */
#include "guest-agent/egress/nss_store.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

#define PAGE_SIZE (64 * KIB)
#define FILE_HEADER_SIZE 100
#define PAGE_HEADER_SIZE 8
#define TABLE_LEAF 0x0d
/* A row's header gives each value's type. That of a blob or a text includes its size. */
#define TYPE_NULL 0
#define TYPE_BYTE 1
#define TYPE_BLOB(size) (12 + 2 * (size))
#define TYPE_TEXT(size) (13 + 2 * (size))

enum {
    CLASS = 0,
    IS_TOKEN = 1,
    IS_PRIVATE = 2,
    LABEL = 3,
    VALUE = 0x11,
    CERTIFICATE_TYPE = 0x80,
    ISSUER = 0x81,
    SERIAL = 0x82,
    SUBJECT = 0x101,
    KEY_ID = 0x102,
};
#define TRUST_SERVERS 0xce536358
#define TRUST_CLIENTS 0xce536359
#define TRUST_CODE 0xce53635a
#define TRUST_MAIL 0xce53635b
#define STEP_UP 0xce536360
#define CERTIFICATE_SHA1 0xce5363b4

/* Values, as NSS stores them. */
#define LITERAL(text) ((struct bytes){(const uint8_t *)(text), sizeof(text) - 1})
#define CLASS_CERTIFICATE LITERAL("\0\0\0\1")
#define CLASS_TRUST LITERAL("\xce\x53\x43\x53")
#define TRUSTED_CA LITERAL("\xce\x53\x43\x52")
#define MUST_VERIFY LITERAL("\xce\x53\x43\x53")

/* A query fails if a column is missing, so these span all that NSS asks of certificates and trust.
 */
static const struct {
    uint32_t first;
    uint32_t last;
} columns[] = {{0, 0x12},
               {0x80, 0x90},
               {0x100, 0x10c},
               {0x170, 0x172},
               {0x620, 0x640},
               {0xce534351, 0xce534380},
               {0xce536351, 0xce536360},
               {0xce5363b4, 0xce5363b5}};

struct attribute {
    uint32_t type;
    struct bytes value;
};

/* Rows are stored from a page's end, and their offsets after its header. */
struct page {
    uint8_t data[PAGE_SIZE];
    size_t header;
    size_t rows;
    size_t content;
};

struct row {
    struct buffer types;
    struct buffer values;
};

static void put16(uint8_t *at, size_t number)
{
    at[0] = (uint8_t)(number >> 8);
    at[1] = (uint8_t)number;
}

static void append_varint(struct buffer *out, size_t number)
{
    for (unsigned shift = 28; shift > 0; shift -= 7) {
        if (number >> shift)
            buffer_append(out, &(uint8_t){(uint8_t)(number >> shift | 0x80)}, 1);
    }
    buffer_append(out, &(uint8_t){number & 0x7f}, 1);
}

static void add_value(struct row *row, size_t type, const void *data, size_t size)
{
    append_varint(&row->types, type);
    buffer_append(&row->values, data, size);
}

/* Frees the row, and leaves it out if there is no room. */
static void add_row(struct page *page, struct row *row)
{
    SCOPED_BUFFER struct buffer cell = {0};
    const size_t offsets = page->header + PAGE_HEADER_SIZE;
    const size_t head = row->types.size + (row->types.size < 0x7f ? 1 : 2); /* it counts itself */

    append_varint(&cell, head + row->values.size);
    append_varint(&cell, page->rows + 1);
    append_varint(&cell, head);
    buffer_append(&cell, row->types.data, row->types.size);
    buffer_append(&cell, row->values.data, row->values.size);
    buffer_free(&row->types);
    buffer_free(&row->values);
    if (offsets + 2 * (page->rows + 1) + cell.size + FILE_HEADER_SIZE <= page->content) {
        page->content -= cell.size;
        memcpy(page->data + page->content, cell.data, cell.size);
        put16(page->data + offsets + 2 * page->rows++, page->content);
    }
    page->data[page->header] = TABLE_LEAF;
    put16(page->data + page->header + 3, page->rows);
    put16(page->data + page->header + 5, page->content);
}

static void add_schema(struct page *page)
{
    /* Pages of 64 KiB, no journal, the newest schema format, and text in UTF-8. */
    static const uint8_t header[FILE_HEADER_SIZE] = {
        'S', 'Q', 'L', 'i', 't', 'e', ' ', 'f', 'o', 'r', 'm', 'a',      't',
        ' ', '3', 0,   0,   1,   1,   1,   0,   64,  32,  32,  [47] = 4, [59] = 1};
    static const char *const names[] = {"table", "nssPublic", "nssPublic"};
    SCOPED_BUFFER struct buffer sql = {0};
    struct row row = {0};

    buffer_printf(&sql, "CREATE TABLE nssPublic (id");
    for (size_t i = 0; i < ARRAY_LEN(columns); i++) {
        for (uint32_t type = columns[i].first; type <= columns[i].last; type++)
            buffer_printf(&sql, ", a%x", type);
    }
    buffer_printf(&sql, ")");
    for (size_t i = 0; i < ARRAY_LEN(names); i++)
        add_value(&row, TYPE_TEXT(strlen(names[i])), names[i], strlen(names[i]));
    add_value(&row, TYPE_BYTE, "\2", 1); /* the table's page */
    add_value(&row, TYPE_TEXT(sql.size), sql.data, sql.size);
    memcpy(page->data, header, sizeof(header));
    page->header = sizeof(header);
    add_row(page, &row);
}

/* The attributes are in the order of their types. */
static void add_object(struct page *page, const struct attribute *attributes, size_t count)
{
    const struct attribute *next = attributes;
    struct row row = {0};

    if (page->rows >= INT8_MAX)
        return;
    const uint8_t id = (uint8_t)(page->rows + 1);
    add_value(&row, TYPE_BYTE, &id, 1);
    for (size_t i = 0; i < ARRAY_LEN(columns); i++) {
        for (uint32_t type = columns[i].first; type <= columns[i].last; type++) {
            if (next < attributes + count && next->type == type) {
                add_value(&row, TYPE_BLOB(next->value.size), next->value.data, next->value.size);
                next++;
            } else {
                add_value(&row, TYPE_NULL, "", 0);
            }
        }
    }
    add_row(page, &row);
}

static void add_certificate(struct page *page, const struct certificate *certificate)
{
    SCOPED_BUFFER struct buffer label = {0};
    uint8_t digest[SHA1_SIZE];

    sha1_of(certificate->der.data, certificate->der.size, digest);
    buffer_printf(&label, "mayfly %zu", page->rows / 2);
    const struct attribute itself[] = {
        {CLASS, CLASS_CERTIFICATE},          {IS_TOKEN, LITERAL("\1")},
        {IS_PRIVATE, LITERAL("\0")},         {LABEL, BYTES_OF(label)},
        {VALUE, BYTES_OF(certificate->der)}, {CERTIFICATE_TYPE, LITERAL("\0\0\0\0")},
        {ISSUER, certificate->issuer},       {SERIAL, certificate->serial},
        {SUBJECT, certificate->subject},     {KEY_ID, {digest, sizeof(digest)}}};
    const struct attribute trust[] = {
        {CLASS, CLASS_TRUST},          {IS_TOKEN, LITERAL("\1")},
        {IS_PRIVATE, LITERAL("\0")},   {LABEL, BYTES_OF(label)},
        {ISSUER, certificate->issuer}, {SERIAL, certificate->serial},
        {TRUST_SERVERS, TRUSTED_CA},   {TRUST_CLIENTS, MUST_VERIFY},
        {TRUST_CODE, MUST_VERIFY},     {TRUST_MAIL, MUST_VERIFY},
        {STEP_UP, LITERAL("\0")},      {CERTIFICATE_SHA1, {digest, sizeof(digest)}}};
    add_object(page, itself, ARRAY_LEN(itself));
    add_object(page, trust, ARRAY_LEN(trust));
}

int nss_store_write(int file, const struct certificates *certificates)
{
    SCOPED_FREE struct page *pages = memory_new(2, sizeof(*pages));

    pages[0].content = pages[1].content = PAGE_SIZE;
    add_schema(&pages[0]);
    for (size_t i = 0; i < certificates->count; i++)
        add_certificate(&pages[1], &certificates->items[i]);
    return fd_write_all(file, pages[0].data, PAGE_SIZE) < 0
               ? -1
               : fd_write_all(file, pages[1].data, PAGE_SIZE);
}
