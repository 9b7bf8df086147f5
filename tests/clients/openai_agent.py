"""The OpenAI Agents SDK's E2B sandbox, with a scripted model. test_e2b_frameworks.py runs it."""

import asyncio
import io
import re
from pathlib import Path

from agents import RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

WAIT = {"yield_time_ms": 120_000}


def type_an_answer(call):
    session = re.search(r"session ID (\d+)", call.input[-1]["output"])[1]
    return [function_call("write_stdin", {"session_id": int(session), "chars": "Ann\n", **WAIT},
                          call_id="type")]


async def converse(session, *steps):
    """What the tools returned."""
    model = ScriptedModel([*steps, [assistant_message("done")]])
    agent = SandboxAgent(name="worker", model=model, capabilities=[Shell()])
    config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
    assert (await Runner.run(agent, "Work.", run_config=config)).final_output == "done"
    return [item["output"] for item in model.last_call.input if "output" in item]


def command(call_id, script, **options):
    return [function_call("exec_command", {"cmd": script, **WAIT, **options}, call_id=call_id)]


async def main():
    client = E2BSandboxClient()
    options = E2BSandboxClientOptions("e2b", timeout=3600, pause_on_exit=True)
    manifest = Manifest(entries={"data/numbers": File(content=b"1\n2\n39\n")})
    async with await client.create(manifest=manifest, options=options) as session:
        added, failed, _, greeted = await converse(
            session,
            command("add", "awk '{ n += $1 } END { print n }' data/numbers | tee total"),
            command("fail", "echo why >&2; exit 3"),
            command("ask", "read name; echo hello $name", tty=True, yield_time_ms=250),
            ModelStep.respond(type_an_answer))
        assert "code 0" in added and added.rstrip().endswith("42"), added
        assert "code 3" in failed and "why" in failed, failed
        assert "hello Ann" in greeted, greeted
        archive = await session.persist_workspace()

    async with await client.resume(session.state) as resumed:
        assert resumed.state.sandbox_id == session.state.sandbox_id
        [kept] = await converse(resumed, command("read", "cat total && rm total"))
        assert kept.rstrip().endswith("42"), kept
        await resumed.hydrate_workspace(io.BytesIO(archive.read()))
        assert (await resumed.read(Path("total"))).read() == b"42\n"


asyncio.run(main())
