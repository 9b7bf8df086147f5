"""Never run. mypy checks here that types reach users through the sync wrappers. With --strict, an
ignore that hides no error is itself one."""

from collections.abc import Iterator

import mayfly
from typing_extensions import assert_type


def use_sync() -> None:
    assert_type(mayfly.run(["ls"], timeout=5), mayfly.Result)
    mayfly.run(["ls"], timeot=5)  # type: ignore[call-arg]
    with mayfly.Client(policy="policy.json") as client, client.sandbox() as box:
        assert_type(client.start_call("pay").wait(), mayfly.Result)
        assert_type(box.read("a"), bytes)
        assert_type(box.fork(2), list[mayfly.Sandbox])
        assert_type(iter(box.stream(["ls"])), Iterator[mayfly.Output])
        box.exec(["ls"], memory="1G")  # type: ignore[call-arg]


async def use_async() -> None:
    async with mayfly.AsyncClient() as client, client.sandbox() as box:
        assert_type(await box.read("a"), bytes)
        assert_type(await client.sandbox(), mayfly.AsyncSandbox)
