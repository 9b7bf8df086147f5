/* The report for a terminal. A check that passed gets one line, and the others also say why. */
#include <stdio.h>

#include "vmm/cli/display.h"
#include "vmm/verify/report.h"
#include "vmm/verify/values.h"

PRINTF_LIKE(1, 2) static void print_line(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    SCOPED_JSON json_object *line = new_text_from(format, args);
    va_end(args);
    display_text(json_text(line), strlen(json_text(line)));
    putchar('\n');
}

static void print_members(const char *title, json_object *members)
{
    if (json_object_object_length(members) > 0)
        printf("%s\n", title);
    json_object_object_foreach (members, key, value) {
        if (value)
            print_line("  %-15s %s", key, json_object_get_string(value));
    }
    putchar('\n');
}

static void print_list(const char *title, json_object *list)
{
    printf("%s\n", title);
    EACH_ITEM (item, list)
        print_line("  - %s", text_at(item, ""));
    putchar('\n');
}

static void print_check(json_object *check)
{
    const bool passed = text_equals(check, "verdict", "pass");

    print_line("  %-10s  %-23s %s",
               passed                                  ? "pass"
               : text_equals(check, "verdict", "fail") ? "FAIL"
                                                       : "not tested",
               text_at(check, "id"), text_at(check, "expected"));
    EACH_ITEM (finding, value_at(check, "findings")) {
        if (!text_equals(finding, "verdict", "pass"))
            print_line("%14s> %s", "", text_at(finding, "text"));
    }
}

static void print_changes(json_object *baseline)
{
    json_object *changes = value_at(baseline, "changes");

    print_line("%s since %s", item_count(changes) ? "Changes" : "Nothing has changed",
               text_at(baseline, "started"));
    EACH_ITEM (change, changes)
        print_line("  %s: %s -> %s", text_at(change, "what"),
                   value_at(change, "before") ? text_at(change, "before") : "(none)",
                   value_at(change, "now") ? text_at(change, "now") : "(none)");
    putchar('\n');
}

static void print_controls(json_object *controls)
{
    printf("Evidence for\n");
    for (const char *const *verdict = WORDS("pass", "fail", "not_tested"); *verdict; verdict++) {
        SCOPED_JSON json_object *ids = json_new_array();
        EACH_ITEM (control, controls) {
            if (text_equals(control, "verdict", *verdict))
                json_append_text(ids, text_at(control, "id"));
        }
        SCOPED_JSON json_object *joined = new_joined(ids, " ");
        if (item_count(ids) > 0)
            print_line("  %-10s  %s", strcmp(*verdict, "not_tested") ? *verdict : "not tested",
                       json_text(joined));
    }
    putchar('\n');
}

void report_print_text(json_object *report)
{
    SCOPED_JSON json_object *tally = report_tally(report);

    print_members("Tested", value_at(report, "subject"));
    print_members("Inside the guest", value_at(report, "inventory"));
    print_list("How the set-up differed from the policy", value_at(report, "differences"));
    print_list("Never tested", value_at(report, "beyond_scope"));
    print_controls(value_at(report, "controls"));
    printf("Checks\n");
    EACH_ITEM (check, value_at(report, "checks"))
        print_check(check);
    putchar('\n');
    if (value_at(report, "baseline"))
        print_changes(value_at(report, "baseline"));
    printf("%s: %s\n", json_get_flag(report, "ok") ? "Passed" : "FAILED", json_text(tally));
}
