#include "vmm/verify/controls.h"

#include "vmm/verify/values.h"

#define AGENTIC "OWASP Top 10 for Agentic Applications 2026"
#define IDENTITIES "OWASP Non-Human Identities Top 10, 2025"
#define NIST "NIST SP 800-53 Rev. 5"

/* The OWASP lists are complete, so that a reader sees which risks no check covers. Their topics are
 * OWASP's titles. The NIST topics are our own short descriptions. */
static const struct control {
    const char *id;
    const char *framework;
    const char *topic;
} controls[] = {
    {"ASI01", AGENTIC, "Agent Goal Hijack"},
    {"ASI02", AGENTIC, "Tool Misuse and Exploitation"},
    {"ASI03", AGENTIC, "Identity and Privilege Abuse"},
    {"ASI04", AGENTIC, "Agentic Supply Chain Vulnerabilities"},
    {"ASI05", AGENTIC, "Unexpected Code Execution (RCE)"},
    {"ASI06", AGENTIC, "Memory & Context Poisoning"},
    {"ASI07", AGENTIC, "Insecure Inter-Agent Communication"},
    {"ASI08", AGENTIC, "Cascading Failures"},
    {"ASI09", AGENTIC, "Human-Agent Trust Exploitation"},
    {"ASI10", AGENTIC, "Rogue Agents"},
    {"NHI1:2025", IDENTITIES, "Improper Offboarding"},
    {"NHI2:2025", IDENTITIES, "Secret Leakage"},
    {"NHI3:2025", IDENTITIES, "Vulnerable Third-Party NHI"},
    {"NHI4:2025", IDENTITIES, "Insecure Authentication"},
    {"NHI5:2025", IDENTITIES, "Overprivileged NHI"},
    {"NHI6:2025", IDENTITIES, "Insecure Cloud Deployment Configurations"},
    {"NHI7:2025", IDENTITIES, "Long-Lived Secrets"},
    {"NHI8:2025", IDENTITIES, "Environment Isolation"},
    {"NHI9:2025", IDENTITIES, "NHI Reuse"},
    {"NHI10:2025", IDENTITIES, "Human Use of NHI"},
    {"AC-2", NIST, "Granting and withdrawing access"},
    {"AC-3", NIST, "Enforcing access"},
    {"AC-4", NIST, "Where information may flow"},
    {"AC-6", NIST, "No more privilege than is needed"},
    {"AU-2", NIST, "Which events are logged"},
    {"AU-3", NIST, "What a record holds"},
    {"AU-4", NIST, "Room for the log"},
    {"AU-9", NIST, "Protecting the log"},
    {"AU-11", NIST, "Keeping records long enough"},
    {"AU-12", NIST, "Producing records"},
    {"CM-5", NIST, "Who may change the system"},
    {"CM-7", NIST, "No more function than is needed"},
    {"IA-5", NIST, "Managing credentials"},
    {"IA-5(6)", NIST, "Protecting credentials"},
    {"SC-4", NIST, "Information in shared resources"},
    {"SC-5", NIST, "Withstanding denial of service"},
    {"SC-7", NIST, "Guarding the boundary"},
    {"SC-7(5)", NIST, "Denying traffic by default"},
    {"SC-8", NIST, "Protecting data in transit"},
    {"SC-24", NIST, "Failing in a known state"},
    {"SC-39", NIST, "Isolating processes"},
    {"SI-7", NIST, "Detecting changes to software and data"},
    {"SI-10", NIST, "Validating input"},
    {"SI-15", NIST, "Validating output"},
};

static bool cites(json_object *check, const char *id)
{
    EACH_ITEM (cited, value_at(check, "controls")) {
        if (text_equals(cited, "", id))
            return true;
    }
    return false;
}

static json_object *describe(const struct control *control, json_object *checks)
{
    json_object *entry = new_pair("id", new_text("%s", control->id));
    json_object *ids = json_new_array();
    size_t passed = 0;
    bool failed = false;

    EACH_ITEM (check, checks) {
        if (!cites(check, control->id))
            continue;
        json_append_text(ids, text_at(check, "id"));
        passed += text_equals(check, "verdict", "pass");
        failed |= text_equals(check, "verdict", "fail");
    }
    json_set_text(entry, "framework", control->framework);
    json_set_text(entry, "topic", control->topic);
    json_set(entry, "checks", ids);
    json_set_text(entry, "verdict",
                  failed                                    ? "fail"
                  : passed > 0 && passed == item_count(ids) ? "pass"
                                                            : "not_tested");
    return entry;
}

json_object *controls_describe(json_object *checks)
{
    json_object *list = json_new_array();

    for (size_t i = 0; i < ARRAY_LEN(controls); i++)
        json_append(list, describe(&controls[i], checks));
    return list;
}
