/* Lays a story out as one HTML page, which has no script and loads nothing. Text from the log goes
 * only between tags, never into an attribute. */
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/sha256.h"
#include "vmm/review/story_step.h"

static const char style[] =
    ":root{color-scheme:light dark;--text:#1c2128;--dim:#59636e;--line:#d1d9e0;--page:#fff;"
    "--good:#1a7f37;--warning:#9a6700;--denied:#cf222e;--claim:#f4eefe;--guest:#6639ba}"
    "@media(prefers-color-scheme:dark){:root{--text:#e6edf3;--dim:#9198a1;--line:#3d444d;"
    "--page:#0d1117;--good:#3fb950;--warning:#d29922;--denied:#ff7b72;--claim:#231a38;"
    "--guest:#c9a7ff}}"
    "body{font:15px/1.45 system-ui,sans-serif;color:var(--text);background:var(--page);"
    "max-width:62rem;margin:2rem auto;padding:0 1rem;overflow-wrap:anywhere}"
    "h1{font-size:1.6rem}h2{font-size:1.15rem;margin:2rem 0 .6rem;padding-bottom:.3rem;"
    "border-bottom:1px solid var(--line);break-after:avoid}"
    "h3{font-size:1rem;margin:0}"
    "code,pre,small,time{font:13px/1.6 ui-monospace,monospace;unicode-bidi:isolate}"
    "small,time,dt{color:var(--dim)}small{display:block;font-size:12px}time{margin-right:.8rem}"
    "h3 code{margin-left:.6rem;color:var(--text)}"
    "article{border-left:3px solid var(--line);padding:.3rem 0 .3rem .8rem;margin:2px 0}"
    ".good{border-color:var(--good)}.good h3{color:var(--good)}"
    ".warning{border-color:var(--warning)}.warning h3{color:var(--warning)}"
    ".denied{border-color:var(--denied)}.denied h3{color:var(--denied)}"
    "dl{display:grid;grid-template-columns:9.7rem minmax(0,1fr);margin:.2rem 0 0;font-size:14px}"
    "dd{margin:0}pre{margin:0;white-space:pre-wrap;overflow:hidden}"
    ".claim{background:var(--claim);border-radius:4px;padding:.1rem .5rem;margin:1px 0;"
    "display:flex;gap:.6rem;align-items:baseline}"
    ".claim b{color:var(--guest);font-size:12px;flex:none}"
    "@media(max-width:36rem){dl{display:block}}";

static void print_escaped(FILE *out, const char *text)
{
    while (*text) {
        const size_t plain = strcspn(text, "&<>\"'");

        fwrite(text, 1, plain, out);
        text += plain;
        if (*text)
            fprintf(out, "&#%d;", *text++);
    }
}

static void print_element(FILE *out, const char *tag, const char *text)
{
    fprintf(out, "<%s>", tag);
    print_escaped(out, text);
    fprintf(out, "</%s>", tag);
}

static void begin(FILE *out, const char *task, const char *const *introduction)
{
    const struct sha256_digest digest = sha256_of(style, strlen(style));
    SCOPED_BUFFER struct buffer hash = {0};

    base64_append(&hash, digest.bytes, sizeof(digest.bytes));
    fprintf(out,
            STORY_HTML_OPENING
            "\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
            "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; "
            "style-src 'sha256-%s'; base-uri 'none'; form-action 'none'\">\n"
            "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
            "<style>%s</style>\n<title>Audit report: ",
            hash.data, style);
    print_escaped(out, task);
    fputs("</title>\n</head>\n<body>\n<h1>Audit report for the task ", out);
    print_element(out, "bdi", task);
    fputs("</h1>\n<p>", out);
    for (; *introduction; introduction++) {
        print_escaped(out, *introduction);
        fputs(**introduction ? "\n" : "</p>\n<p>", out);
    }
    fputs("</p>\n", out);
}

static void section(FILE *out, const char *title, const char *id)
{
    fputs("<h2>", out);
    print_escaped(out, title);
    if (*id)
        print_element(out, "small", id);
    fputs("</h2>\n", out);
}

static void print_field(FILE *out, const struct story_field *field)
{
    print_element(out, "dt", field->name);
    fputs("<dd>", out);
    if (*field->text) {
        fputs(field->is_claim ? "<div class=\"claim\"><b>guest&gt;</b>" : "<div>", out);
        print_element(out, "pre", field->text);
        fputs("</div>", out);
    }
    if (*field->note)
        print_element(out, "small", field->note);
    fputs("</dd>\n", out);
}

static void step(FILE *out, const struct story_step *step)
{
    static const char *const classes[] = {[TONE_PLAIN] = "plain",
                                          [TONE_GOOD] = "good",
                                          [TONE_WARNING] = "warning",
                                          [TONE_DENIED] = "denied"};

    fprintf(out, "<article class=\"%s\"><h3>", classes[step->tone]);
    if (*step->time)
        print_element(out, "time", step->time);
    print_escaped(out, step->title);
    fputc(' ', out);
    if (step->subject)
        print_element(out, "code", step->subject);
    fputs(step->field_count > 0 ? "</h3>\n<dl>\n" : "</h3>", out);
    for (size_t i = 0; i < step->field_count; i++)
        print_field(out, &step->fields[i]);
    fputs(step->field_count > 0 ? "</dl></article>\n" : "</article>\n", out);
}

static void end(FILE *out)
{
    fputs("<p>End of the report.</p>\n</body>\n</html>\n", out);
}

const struct story_format story_as_html = {begin, section, step, end};
