"""Servers for the tests of ports. It runs in a guest, and prints "ready" once they all listen."""

import asyncio
import base64
import hashlib
import json
import resource
import socket
import urllib.parse

WEB, WEB_ON_IPV6, ECHO, DIGEST, SPEAKS_FIRST, ENDLESS, STUCK = range(3000, 3007)
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
state = {"heard": None, "sent": 0, "open": 0}


async def echo(reader, writer):
    state["open"] += 1
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    finally:
        state["open"] -= 1


async def digest(reader, writer):
    """Answers only when the client has stopped sending."""
    writer.write(hashlib.sha256(await reader.read()).hexdigest().encode())


async def speaks_first(reader, writer):
    writer.write(b"hello")
    writer.write_eof()
    state["heard"] = (await reader.read()).decode()


async def endless(reader, writer):
    while True:
        writer.write(bytes(range(256)) * 256)
        await writer.drain()
        state["sent"] += 1 << 16


async def read_body(reader, fields):
    if "transfer-encoding" not in fields:
        return await reader.readexactly(int(fields.get("content-length", 0)))
    body = b""
    while size := int(await reader.readline(), 16):
        body += (await reader.readexactly(size + 2))[:-2]
    await reader.readline()
    return body


async def web(reader, writer):
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    line, *lines = head.split("\r\n")[:-2]
    fields = {name.lower(): value for name, value in (each.split(": ", 1) for each in lines)}
    path, _, query = line.split()[1].partition("?")
    if path == "/raw":
        writer.write(urllib.parse.unquote_to_bytes(query))
    elif path == "/websocket":
        accept = hashlib.sha1((fields["sec-websocket-key"] + WEBSOCKET_GUID).encode()).digest()
        writer.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
                     b"Sec-WebSocket-Accept: " + base64.b64encode(accept) + b"\r\n\r\nfirst")
        await echo(reader, writer)
    elif path == "/events":
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n")
        await echo(reader, writer)
    elif path == "/deaf":
        await asyncio.Event().wait()
    elif path == "/flood":
        writer.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
        await endless(reader, writer)
    elif path == "/mirror":
        left = int(fields["content-length"])
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % left)
        while left and (data := await reader.read(1 << 16)):
            left -= len(data)
            writer.write(data)
            await writer.drain()
    else:
        body = await read_body(reader, fields)
        text = json.dumps({"line": line, "fields": fields, "head": head, "state": state,
                           "sha256": hashlib.sha256(body).hexdigest()}).encode()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(text), text))


def closing(serve):
    async def serve_and_close(reader, writer):
        try:
            await serve(reader, writer)
        except (OSError, asyncio.IncompleteReadError):
            pass
        writer.close()
    return serve_and_close


async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
    for serve, port in [(web, WEB), (web, WEB_ON_IPV6), (echo, ECHO), (digest, DIGEST),
                        (speaks_first, SPEAKS_FIRST), (endless, ENDLESS)]:
        await asyncio.start_server(closing(serve), "::1" if port == WEB_ON_IPV6 else "127.0.0.1",
                                   port)
    with socket.create_server(("127.0.0.1", STUCK), backlog=1):
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
