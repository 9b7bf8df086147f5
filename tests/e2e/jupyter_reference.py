"""Reads a JSON list of cells, runs them in a real ipykernel, and prints each one's messages."""

import json
import sys

from jupyter_client.manager import run_kernel

with run_kernel() as client:
    transcripts = []
    for code in json.load(sys.stdin):
        messages = []
        client.execute_interactive(code, allow_stdin=False, stop_on_error=False,
                                   output_hook=messages.append)
        transcripts.append([[each["msg_type"], each["content"]] for each in messages])
json.dump(transcripts, sys.stdout)
