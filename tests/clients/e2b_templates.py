"""Builds templates with E2B's Python SDK. test_e2b_templates.py runs it in an empty folder."""

import asyncio
from pathlib import Path

from e2b import AsyncTemplate, BuildException, Sandbox, Template, wait_for_file


def drain(pages):
    items = []
    while pages.has_next:
        items += pages.next_items()
    return items


Path("a.txt").write_text("copied\n")
template = (Template(file_context_path=".").from_base_image().copy("a.txt", "a.txt")
            .run_cmd("echo from the step")
            .set_start_cmd("cp a.txt started", wait_for_file("started")))
lines = []
first = Template.build(template, "py", on_build_logs=lambda entry: lines.append(entry.message))
assert "from the step" in lines, lines
second = asyncio.run(AsyncTemplate.build(template, "py:v2"))
Template.build(Template().from_template("py"), "child")

sandbox = Sandbox.create("child", request_timeout=600)
assert sandbox.files.read("started") == "copied\n"
sandbox.kill()

try:
    Template.build(Template().from_base_image().run_cmd("false"), "py")
    raise AssertionError("it built")
except BuildException as error:
    assert "'false'" in str(error), error

assert [(each.names, each.spawn_count) for each in drain(Template.list(limit=1))] == [
    (["child"], 1), (["py"], 0)]
info = Template.get_info("py")
assert (info.build_count, info.build_status, info.default_build.build_id) == (
    3, "error", first.build_id), info
assert [each.tags for each in drain(Template.list_builds("py", limit=2))] == [
    [], ["v2"], ["default"]]
assert [each.build_id for each in drain(Template.list_builds("py", tags=["v2"]))] == [
    second.build_id]
assert Template.assign_tags("py:v2", "new").build_id == second.build_id
assert [each.tag for each in Template.get_tags("py")] == ["default", "v2", "new"]
assert [Template.delete(first.template_id), Template.delete("py")] == [True, False]
assert not Template.exists("py") and Template.exists("child")
