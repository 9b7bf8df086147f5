/* The libvirt engine's URIs, its domain's description, and what a security label is taken for. */
#include "tests/unit/unit.h"

#include <stdio.h>

#include "vmm/engine/confinement.h"
#include "vmm/engine/libvirt/xml.h"

static void a_local_uri_is_written_afresh(UNUSED void **state)
{
    static const char *const cases[][2] = {
        {"qemu:///system", "qemu+unix:///system"},
        {"qemu+unix:///session", "qemu+unix:///session"},
        {"qemu:///session?socket=/a/b-c.d", "qemu+unix:///session?socket=/a/b-c.d"},
        {"qemu:///system?socket=%2fa%26command=b c?",
         "qemu+unix:///system?socket=/a%26command%3Db%20c%3F"},
        {"qemu:///embed", "qemu:///embed"},
        {"qemu:///embed?root=/%25\xc3\xa9", "qemu:///embed?root=/%25%C3%A9"},
    };
    char text[LIBVIRT_URI_MAX];
    struct libvirt_uri uri;
    struct error err;

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        assert_int_equal(libvirt_uri_parse(&uri, cases[i][0], &err), 0);
        libvirt_uri_format(&uri, text);
        assert_string_equal(text, cases[i][1]);
    }
}

static void any_other_uri_is_refused(UNUSED void **state)
{
    /* clang-format off */
    static const char *const cases[] = {
        "", "alias", "test:///default", "lxc:///system", "QEMU:///system", "qemu:///systemx",
        "qemu://host/system", "qemu+ssh:///system", "qemu+ext:///system", "qemu+tls:///system",
        "qemu:///system?command=/a", "qemu:///system?name=x", "qemu:///system?root=/a",
        "qemu:///system?socket=/a&command=/b", "qemu:///system?socket=/a;command=/b",
        "qemu:///system?socket=/a#b", "qemu:///system?socket=", "qemu:///system?socket=@a",
        "qemu:///system?socket=/a%", "qemu:///system?socket=/a%4", "qemu:///system?socket=/a%00b",
        "qemu:///system?socket=/a\n", "qemu:///embed?root=a", "qemu:///embed?socket=/a",
    };
    /* clang-format on */
    struct libvirt_uri uri;
    struct error err;

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        assert_int_equal(libvirt_uri_parse(&uri, cases[i], &err), -1);
        assert_int_equal(err.code, ERROR_BAD_USAGE);
    }
}

static void the_longest_path_fits_when_it_is_all_escaped(UNUSED void **state)
{
    char text[LIBVIRT_URI_MAX] = "qemu:///session?socket=/";
    char written[LIBVIRT_URI_MAX];
    struct libvirt_uri uri;
    struct error err;

    memset(text + strlen(text), ' ', LIBVIRT_PATH_MAX - 2);
    assert_int_equal(libvirt_uri_parse(&uri, text, &err), 0);
    libvirt_uri_format(&uri, written);
    assert_true(strlen(written) > 3 * (size_t)(LIBVIRT_PATH_MAX - 2));
    text[strlen(text)] = ' ';
    assert_int_equal(libvirt_uri_parse(&uri, text, &err), -1);
}

static void text_stays_text_in_the_description(UNUSED void **state)
{
    struct libvirt_request request = {.folder = "/<a b='c'>&\",d={name}", .memory = GIB, .cpus = 3};
    SCOPED_BUFFER struct buffer xml = {0};
    struct error err;

    assert_int_equal(xml_describe_domain(&xml, "</name>", &request, &err), 0);
    assert_contains(xml.data, "<name>&#60;/name&#62;</name>");
    assert_contains(xml.data, "<kernel>/&#60;a b=&#39;c&#39;&#62;&#38;&#34;,d={name}/kernel<");
    assert_contains(xml.data, "path=/&#60;a b=&#39;c&#39;&#62;&#38;&#34;,,d={name}/socket'");
    assert_contains(xml.data, "<domain type='qemu'");
    assert_null(strstr(xml.data, "memory-backend="));

    static const char *const impossible[] = {"/a\nb", "/\xff", "/\xef\xbf\xbf"};
    for (size_t i = 0; i < ARRAY_LEN(impossible); i++) {
        snprintf(request.folder, sizeof(request.folder), "%s", impossible[i]);
        assert_int_equal(xml_describe_domain(&xml, "a", &request, &err), -1);
    }
}

static void only_an_enforced_label_of_libvirts_counts(UNUSED void **state)
{
    static const char svirt[] = "system_u:system_r:svirt_tcg_t:s0:c1,c2";

    assert_int_equal(confinement_of_label("libvirt-0b1c (enforce)", false), CONFINED_BY_APPARMOR);
    assert_int_equal(confinement_of_label("libvirt-0b1c (complain)", true), 0);
    assert_int_equal(confinement_of_label("libvirtd (enforce)", true), 0);
    assert_int_equal(confinement_of_label("unconfined", true), 0);
    assert_int_equal(confinement_of_label(svirt, true), CONFINED_BY_SELINUX);
    assert_int_equal(confinement_of_label(svirt, false), 0);
    assert_int_equal(confinement_of_label("system_u:system_r:virtd_t:s0", true), 0);
}

static void an_emulator_with_only_its_filter_is_called_no_boundary(UNUSED void **state)
{
    struct confinement confinement = {.driver = "session", .layers = CONFINED_BY_SECCOMP};

    assert_contains(confinement_describe(&confinement).text, "seccomp. That is no boundary");
    confinement.layers |= CONFINED_BY_APPARMOR;
    assert_contains(confinement_describe(&confinement).text, "apparmor, seccomp. That is the only");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_local_uri_is_written_afresh),
        cmocka_unit_test(any_other_uri_is_refused),
        cmocka_unit_test(the_longest_path_fits_when_it_is_all_escaped),
        cmocka_unit_test(text_stays_text_in_the_description),
        cmocka_unit_test(only_an_enforced_label_of_libvirts_counts),
        cmocka_unit_test(an_emulator_with_only_its_filter_is_called_no_boundary),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
