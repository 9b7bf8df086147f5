/* The report as one HTML page, with no script and no external resource. Untrusted text must go
 * through put(), which escapes it. */
#include "vmm/base/unicode.h"
#include "vmm/verify/report.h"
#include "vmm/verify/values.h"

static const char head[] =
    "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
    "'unsafe-inline'\">\n"
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
    "<title>mayfly verify</title>\n<style>\n"
    ":root{color-scheme:light dark;--pass:#146c36;--fail:#b3261e;--skip:#7a5900;--line:#8884}\n"
    "@media(prefers-color-scheme:dark){:root{--pass:#6dd58c;--fail:#ff8a80;--skip:#f0c14b}}\n"
    "body{font:15px/1.45 system-ui,sans-serif;max-width:72rem;margin:2rem auto;padding:0 1rem}\n"
    "h1{margin-bottom:.2rem}h2{margin-top:2.2rem}h3{margin:1.4rem 0 .3rem}\n"
    "table{border-collapse:collapse;width:100%;table-layout:fixed}\n"
    "th,td{text-align:left;vertical-align:top;padding:.45rem .7rem .45rem 0;"
    "border-top:1px solid var(--line)}\n"
    "th,td,li,p{overflow-wrap:anywhere}tr{break-inside:avoid}\n"
    "code,.facts td{font:13px/1.6 ui-monospace,monospace}.facts th{width:11rem}\n"
    "td ul{margin:0;padding-left:1.1rem}td p{margin:0 0 .3rem}small{opacity:.75}\n"
    ".narrow{width:6.5rem}.half{width:38%}\n"
    ".pass{color:var(--pass)}.fail{color:var(--fail)}.not_tested{color:var(--skip)}\n"
    "li.pass{color:inherit}.lead{font-size:1.25rem;margin:0}\n"
    "@media(max-width:45rem){table,tbody,tr,th,td{display:block}thead{display:none}"
    "tr{border-top:1px solid var(--line);padding:.4rem 0}th,td{border:0;padding:.1rem 0}}\n"
    "</style>\n";

static void put_escaped(struct buffer *page, const char *text)
{
    static const char special[] = "<>&\"'";
    static const char *const entities[] = {"&lt;", "&gt;", "&amp;", "&quot;", "&#39;"};
    SCOPED_BUFFER struct buffer visible = {0};

    unicode_append_visible(&visible, text, strlen(text));
    for (size_t i = 0; i < visible.size; i++) {
        const char *found = strchr(special, visible.data[i]);
        const char *entity = found ? entities[found - special] : NULL;
        buffer_append(page, entity ? entity : &visible.data[i], entity ? strlen(entity) : 1);
    }
}

/* Writes `markup`, replacing each '$' with the next of `texts`, escaped. */
static void put_all(struct buffer *page, const char *markup, const char *const *texts)
{
    for (const char *mark; (mark = strchr(markup, '$')) && *texts; markup = mark + 1) {
        buffer_append(page, markup, (size_t)(mark - markup));
        put_escaped(page, *texts++);
    }
    buffer_append(page, markup, strlen(markup));
}
#define put(page, markup, ...) put_all(page, markup, WORDS(__VA_ARGS__))

static void put_markup(struct buffer *page, const char *markup)
{
    buffer_append(page, markup, strlen(markup));
}

static void put_verdict(struct buffer *page, json_object *entry)
{
    const char *verdict = text_at(entry, "verdict");

    put(page, "<td><b class=\"$\">$</b></td>", verdict,
        strcmp(verdict, "not_tested") ? verdict : "not tested");
}

static void put_check(struct buffer *page, json_object *check)
{
    SCOPED_JSON json_object *controls = new_joined(value_at(check, "controls"), ", ");

    put(page, "<tr id=\"$\">", text_at(check, "id"));
    put_verdict(page, check);
    put(page,
        "<td><p><code><b>$</b></code></p><p>$</p><p><i>Expected:</i> $</p><small>$</small></td>"
        "<td><ul>",
        text_at(check, "id"), text_at(check, "request"), text_at(check, "expected"),
        json_text(controls));
    EACH_ITEM (finding, value_at(check, "findings"))
        put(page, "<li class=\"$\">$$</li>", text_at(finding, "verdict"),
            text_equals(finding, "verdict", "fail") ? "Failed: " : "", text_at(finding, "text"));
    put_markup(page, "</ul></td></tr>\n");
}

static void put_checks(struct buffer *page, json_object *checks)
{
    put_markup(page, "<h2>Checks</h2>\n<table><thead><tr><th class=\"narrow\">Verdict</th>"
                     "<th class=\"half\">Request</th><th>Observed</th></tr></thead>\n");
    for (const char *const *verdict = WORDS("fail", "not_tested", "pass"); *verdict; verdict++) {
        EACH_ITEM (check, checks) {
            if (text_equals(check, "verdict", *verdict))
                put_check(page, check);
        }
    }
    put_markup(page, "</table>\n");
}

static void put_facts(struct buffer *page, const char *title, json_object *facts)
{
    put(page, "<h2>$</h2>\n<table class=\"facts\">\n", title);
    json_object_object_foreach (facts, key, value) {
        if (value)
            put(page, "<tr><th>$</th><td>$</td></tr>\n", key, json_object_get_string(value));
    }
    put_markup(page, "</table>\n");
}

static void put_list(struct buffer *page, const char *title, json_object *list)
{
    put(page, "<h2>$</h2>\n<ul>\n", title);
    EACH_ITEM (item, list)
        put(page, "<li>$</li>\n", text_at(item, ""));
    put_markup(page, "</ul>\n");
}

static void put_changes(struct buffer *page, json_object *baseline)
{
    json_object *changes = value_at(baseline, "changes");

    put(page, "<h2>$ since $</h2>\n", item_count(changes) ? "Changes" : "Nothing has changed",
        text_at(baseline, "started"));
    if (item_count(changes) == 0)
        return;
    put_markup(page, "<table><thead><tr><th>What</th><th>Before</th><th>Now</th></tr></thead>\n");
    EACH_ITEM (change, changes)
        put(page, "<tr><td><code>$</code></td><td>$</td><td>$</td></tr>\n", text_at(change, "what"),
            text_at(change, "before"), text_at(change, "now"));
    put_markup(page, "</table>\n");
}

static void put_controls(struct buffer *page, json_object *controls)
{
    const char *framework = "";

    put_markup(page, "<h2>Risks and controls</h2>\n<p>A verdict here is that of the checks beside "
                     "it. They are evidence about the sandbox, and do not show compliance.</p>\n");
    EACH_ITEM (control, controls) {
        if (!text_equals(control, "framework", framework)) {
            put_markup(page, *framework ? "</table>\n" : "");
            framework = text_at(control, "framework");
            put(page,
                "<h3>$</h3>\n<table><thead><tr><th class=\"narrow\">Verdict</th>"
                "<th class=\"half\">Topic</th><th>Checks</th></tr></thead>\n",
                framework);
        }
        put_markup(page, "<tr>");
        put_verdict(page, control);
        put(page, "<td><b>$</b> $</td><td>", text_at(control, "id"), text_at(control, "topic"));
        EACH_ITEM (id, value_at(control, "checks"))
            put(page, "$<a href=\"#$\">$</a>", id_index ? ", " : "", text_at(id, ""),
                text_at(id, ""));
        put_markup(page, "</td></tr>\n");
    }
    put_markup(page, "</table>\n");
}

static void put_evidence(struct buffer *page, json_object *report)
{
    put_markup(page, "<h2>Markers</h2>\n<table class=\"facts\">\n");
    EACH_ITEM (marker, value_at(report, "markers"))
        put(page, "<tr><th>$</th><td>$</td></tr>\n", text_at(marker, "owner"),
            text_at(marker, "path"));
    put_markup(page, "</table>\n<h2>Commands</h2>\n<details><summary>Every command that was run"
                     "</summary><ol>\n");
    EACH_ITEM (command, value_at(report, "commands")) {
        SCOPED_JSON json_object *line = new_joined(value_at(command, "arguments"), " ");
        json_object *status = value_at(command, "exit_status");
        put(page, "<li><code>mayfly $</code> ($$)</li>\n", json_text(line),
            status ? "exit " : "killed", status ? json_object_get_string(status) : "");
    }
    put_markup(page, "</ol></details>\n");
}

void report_append_html(struct buffer *page, json_object *report)
{
    SCOPED_JSON json_object *tally = report_tally(report);
    const bool ok = json_get_flag(report, "ok");

    put_markup(page, head);
    put(page,
        "<h1>mayfly verify</h1>\n<p class=\"lead\"><b class=\"$\">$</b>$: $</p>\n"
        "<p>On $, with the $ engine and the image $, from $ to $.</p>\n",
        ok ? "pass" : "fail", ok ? "Passed" : "Failed",
        json_get_flag(report, "strict") ? " (strict)" : "", json_text(tally),
        text_at(report, "subject.host"), text_at(report, "subject.engine"),
        text_at(report, "subject.image"), text_at(report, "started"), text_at(report, "finished"));
    if (value_at(report, "baseline"))
        put_changes(page, value_at(report, "baseline"));
    put_checks(page, value_at(report, "checks"));
    put_list(page, "How the set-up differed from the policy", value_at(report, "differences"));
    put_list(page, "Never tested", value_at(report, "beyond_scope"));
    put_facts(page, "What was tested", value_at(report, "subject"));
    put_facts(page, "Inside the guest", value_at(report, "inventory"));
    put_controls(page, value_at(report, "controls"));
    put_evidence(page, report);
    put_markup(page, "</html>\n");
}
