"""Runs one context's cells, one at a time. vmm/sandbox/interpreter.h has the protocol.

The first argument is the language. A second one lists modules to import, and asks for a warm-up.
"""

import os
import sys
from typing import Dict, Optional

from .channel import Channel, Message
from .language import CellError, Language
from .outputs import Outputs


def start_python(outputs: Outputs) -> Language:
    try:
        from .ipython import IPythonCells
        return IPythonCells(outputs)
    except Exception as error:
        from .plain import PlainCells
        absent = isinstance(error, ModuleNotFoundError) and error.name == "IPython"
        return PlainCells(outputs, "the image lacks" if absent else f"did not start ({error!r})")


def start_language(name: str, outputs: Outputs) -> Language:
    if name == "python":
        return start_python(outputs)
    if name == "bash":
        from .bash import BashCells
        return BashCells()
    from .jupyter import KernelCells
    return KernelCells(outputs, name)


class Context:
    def __init__(self, channel: Channel, language: str) -> None:
        self.channel = channel
        self.session = ""
        # Before the language changes any of them.
        self.session_env: Dict[str, str] = dict(os.environ)
        self.outputs = Outputs(channel)
        self.language = start_language(language, self.outputs)
        self.count = 0

    def join_session(self, request: Message) -> None:
        """A process that was saved may wake in another session, as one of many copies."""
        if request["session"] != self.session:
            self.session = request["session"]
            self.language.reseed()
        pairs = (each.partition("=") for each in request["session_env"])
        changed = {name: value for name, _, value in pairs if self.session_env.get(name) != value}
        if changed:
            self.session_env.update(changed)
            os.environ.update(changed)
            self.language.export(changed)

    def run(self, request: Message) -> None:
        code = request["code"].lstrip("\ufeff").replace("\r\n", "\n")
        self.count += bool(code.strip())
        self.channel.cell = request["cell"]
        self.channel.send("number_of_executions", execution_count=self.count)
        self.outputs.begin(code)
        with self.outputs.reporting_errors():
            self.join_session(request)
            with self.channel.interruptible():
                self.language.run(code, request["env"] or {})
        self.outputs.flush()
        self.channel.send("end_of_execution")

    def rehearse(self) -> None:
        """Runs cells whose output goes nowhere, so that no clone repeats their one-time work."""
        for number, code in enumerate(self.language.rehearsal()):
            self.run({"cell": None, "code": code, "env": None, "session": f"rehearsal {number}",
                      "session_env": []})
        self.count = 0
        self.language.end_rehearsal()

    def serve(self) -> None:
        while request := self.channel.receive(self.language.idle):
            self.run(request)


def prepare(channel: Channel, name: str, imports: Optional[str] = None) -> Context:
    context = Context(channel, name)
    if imports is not None:
        for module in imports.replace(",", " ").split():
            try:
                __import__(module)
            except Exception as error:
                raise CellError("ImportError", f"cannot import {module}: {error}")
        context.rehearse()
    return context


def main() -> None:
    channel = Channel()
    arguments, sys.argv = sys.argv[1:], [""]
    try:
        context = prepare(channel, *arguments)
    except Exception as error:
        channel.send_ready(failure=str(error))
        return
    channel.send_ready(cwd=os.getcwd())
    context.serve()
