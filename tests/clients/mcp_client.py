"""Drives the official Python client, with the same input and output as mcp.mjs.

Usage: mcp_client.py auto|legacy COMMAND [ARG...], or mcp_client.py auto|legacy URL KEY
"""

import asyncio
import json
import os
import sys

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client


def say(**message):
    print(json.dumps(message), flush=True)


async def serve(client, key, method, params):
    async def report(progress, total, message):
        say(key=key, progress={"progress": progress, "message": message})

    try:
        result = await (client.list_tools() if method == "list" else client.call_tool(
            params["name"], params["arguments"], progress_callback=report))
        say(key=key, result=result.model_dump(mode="json", by_alias=True, exclude_unset=True))
    except Exception as error:
        say(key=key, error={"code": getattr(error, "code", None), "message": str(error)})


async def main(mode, target, *args):
    if target.startswith("http://"):
        http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {args[0]}"}, timeout=300)
        server = streamable_http_client(target, http_client=http)
    else:
        server = StdioServerParameters(command=target, args=list(args), env=dict(os.environ))
    tasks = {}
    async with Client(server, mode=mode) as client:
        while line := await asyncio.to_thread(sys.stdin.readline):
            order = json.loads(line)
            if "abort" in order:
                tasks[order["abort"]].cancel()
            else:
                tasks[order["key"]] = asyncio.create_task(serve(client, **order))


asyncio.run(main(*sys.argv[1:]))
