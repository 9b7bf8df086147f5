"""Cells of any other language, run by one of the image's Jupyter kernels through jupyter_client."""

import importlib
import json
import os
import queue
import subprocess
import tempfile
from typing import Any, Dict, Optional

from .channel import Message
from .language import CellError, Language, Variables
from .outputs import Outputs

START_SECONDS = 240
QUOTED_MAX = 200
EXIT_CHECK_SECONDS = 0.5
# Jupyter's protocol cannot set a variable, so that takes code in the kernel's language: a statement
# that sets one, and a statement that removes one. Java can change only its system properties.
STATEMENTS = {
    "r": ("Sys.setenv({name} = {value})", "Sys.unsetenv({name})"),
    "python": ("__import__('os').environ[{name}] = {value}",
               "__import__('os').environ.pop({name}, None)"),
    "julia": ("ENV[{name}] = {value}", "delete!(ENV, {name})"),
    "ruby": ("ENV[{name}] = {value}", "ENV.delete({name})"),
    "java": ("System.setProperty({name}, {value});", "System.clearProperty({name});"),
    "javascript": ("process.env[{name}] = {value};", "delete process.env[{name}];"),
    "typescript": ("process.env[{name}] = {value};", "delete process.env[{name}];"),
}
# The character that would start an interpolation within a string.
INTERPOLATION = {"julia": "$", "ruby": "#"}


def quote(text: str, language: str) -> str:
    literal = json.dumps(text, ensure_ascii=False)
    mark = INTERPOLATION.get(language)
    return literal.replace(mark, f"\\{mark}") if mark else literal


def import_client() -> Any:
    try:
        return importlib.import_module("jupyter_client")
    except ImportError:
        raise LookupError("that takes a Jupyter kernel and Python's jupyter_client") from None


def find_kernel(client: Any, wanted: str) -> str:
    """A kernel's name, given that or its language."""
    specs = client.kernelspec.KernelSpecManager().get_all_specs()
    languages: Dict[str, str] = {name: specs[name]["spec"]["language"].lower()
                                 for name in sorted(specs)}
    names = [name for name, language in languages.items() if language == wanted]
    if wanted in languages or names:
        return wanted if wanted in languages else names[0]
    known = ", ".join(f"{name} ({language})" for name, language in languages.items())
    raise LookupError(f"it has no such Jupyter kernel{known and ', only '}{known}")


class KernelCells(Language):
    def __init__(self, outputs: Outputs, wanted: str) -> None:
        self.outputs = outputs
        self.library = import_client()
        self.name = find_kernel(self.library, wanted)
        self.start()

    def start(self) -> None:
        self.manager = self.library.KernelManager(kernel_name=self.name)
        self.language: str = self.manager.kernel_spec.language.lower()
        with tempfile.TemporaryFile() as log:
            self.manager.start_kernel(stdout=subprocess.DEVNULL, stderr=log)
            self.client = self.manager.client()
            self.client.start_channels(stdin=False, hb=False)
            try:
                self.client.wait_for_ready(START_SECONDS)
            except RuntimeError as error:
                log.seek(max(log.tell() - QUOTED_MAX, 0))
                said = log.read().decode(errors="replace").strip() or error
                raise RuntimeError(f"the kernel {self.name} did not start: {said}") from None

    def receive(self, channel: Any, request: str) -> Message:
        """The next message that answers `request`."""
        while True:
            # An interrupt within jupyter_client 7 would leave a task that takes a later message.
            with self.outputs.channel.whole():
                message = self.poll(channel)
            if message and message["parent_header"].get("msg_id") == request:
                return message

    def poll(self, channel: Any) -> Optional[Message]:
        try:
            return dict(channel(timeout=EXIT_CHECK_SECONDS))
        except queue.Empty:
            if self.manager.is_alive():
                return None
        self.client.stop_channels()
        self.manager.cleanup_resources()
        self.start()
        raise CellError("InterpreterDied",
                        f"the kernel {self.name} ended, and its variables are lost")

    def show_error(self, content: Message) -> None:
        self.outputs.error(str(content.get("ename", "")), str(content.get("evalue", "")),
                           "\n".join(content.get("traceback", [])))

    def show(self, kind: str, content: Message) -> None:
        if kind == "stream":
            with self.outputs.channel.whole():
                stream = "stderr" if content["name"] == "stderr" else "stdout"
                self.outputs.channel.write_text(stream, content["text"])
        elif kind in ("execute_result", "display_data", "update_display_data"):
            self.outputs.show(content["data"], kind == "execute_result",
                              (content.get("transient") or {}).get("display_id"))
        elif kind == "clear_output":
            self.outputs.clear(bool(content.get("wait")))
        elif kind == "error":
            self.show_error(content)

    def execute(self, code: str, silent: bool = False) -> None:
        request = self.client.execute(code, silent=silent, store_history=not silent,
                                      allow_stdin=False, stop_on_error=False)
        while True:
            message = self.receive(self.client.get_iopub_msg, request)
            if message["content"].get("execution_state") == "idle":
                break
            if not silent:
                self.show(message["msg_type"], message["content"])
        reply = self.receive(self.client.get_shell_msg, request)["content"]
        if reply["status"] == "error" and not self.outputs.has_error:
            self.show_error(reply)

    def set_variables(self, variables: Dict[str, Optional[str]]) -> None:
        if not variables:
            return
        if self.language not in STATEMENTS:
            raise CellError("NotSupported", f"variables cannot be set in a running {self.name} "
                            "kernel: give them to the sandbox when it is created")
        lines = (STATEMENTS[self.language][value is None].format(
            name=quote(name, self.language), value=quote(value or "", self.language))
            for name, value in variables.items())
        self.execute("\n".join(lines), silent=True)

    def export(self, variables: Variables) -> None:
        self.set_variables(dict(variables))

    def run(self, code: str, env: Variables) -> None:
        self.set_variables(dict(env))
        try:
            self.execute(code)
        except KeyboardInterrupt:
            # The kernel has its own process group.
            self.manager.interrupt_kernel()
            raise
        finally:
            self.set_variables({name: os.environ.get(name) for name in env})
