#!/usr/bin/env python3
"""A smolagents agent whose code runs in a mayfly sandbox, through smolagents' own E2B executor.

It needs `pip install 'smolagents[e2b]'`, and a server as in docs/e2b-clients.md. The model here
follows a script, so that the example needs no account. Put any smolagents model in its place."""

import os
import sys
from typing import Any

from smolagents import ChatMessage, CodeAgent, MessageRole, Model  # type: ignore[import]

ORDERS = "item,price\nlamp,30\ndesk,120\n"
# The second step has a mistake, which the agent sees in the traceback and mends in the third.
SCRIPT = [
    "import csv, getpass\nrows = list(csv.DictReader(orders.splitlines()))\nprint(rows)",
    "total = sum(row['price'] for row in rows)",
    "total = sum(int(row['price']) for row in rows)\n"
    "final_answer({'total': total, 'user': getpass.getuser()})",
]


class ScriptedModel(Model):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(model_id="scripted")
        self.steps = iter(SCRIPT)

    def generate(self, messages: list[ChatMessage], **options: Any) -> ChatMessage:
        return ChatMessage(MessageRole.ASSISTANT, f"<code>\n{next(self.steps)}\n</code>")


def main() -> None:
    if not os.environ.get("E2B_API_URL") or not os.environ.get("E2B_SANDBOX_URL"):
        sys.exit("Set E2B_API_URL and E2B_SANDBOX_URL, or the SDK will call E2B's own service.")
    with CodeAgent([], ScriptedModel(), executor_type="e2b", verbosity_level=-1) as agent:
        answer = agent.run("What do the orders cost in all?", additional_args={"orders": ORDERS})
        for step in agent.memory.steps[1:]:
            print(f"step {step.step_number}:", "failed" if step.error else "ran")
    print(answer)


if __name__ == "__main__":
    main()
