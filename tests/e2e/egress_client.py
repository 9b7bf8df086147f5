"""Runs in a guest: evaluates each line of stdin, and prints its value as a line of JSON."""

import json
import os
import socket
import subprocess
import sys

PROXY = ("127.0.0.1", int(os.environ["https_proxy"].rpartition(":")[2]))
held = []
own = []


def sh(script):
    done = subprocess.run(script, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT, encoding="latin-1")
    return done.stdout + (f"[exit {done.returncode}]" if done.returncode else "")


def read(peer, until=None):
    """All that comes, or enough to include `until`."""
    text = ""
    try:
        while not (until and until in text) and (data := peer.recv(65536)):
            text += data.decode("latin-1")
    except OSError as error:
        text += f"[{type(error).__name__}]"
    return text


def dial(target=None, name=None, address=PROXY):
    """A connection: tunnelled to `target` if there is one, and with TLS if there is a `name`."""
    peer = socket.create_connection(address)
    if target:
        peer.sendall(f"CONNECT {target} HTTP/1.1\r\n\r\n".encode())
        answer = read(peer, "\r\n\r\n")
        if not answer.startswith("HTTP/1.1 200"):
            raise ConnectionError(answer)
    if name:
        import ssl
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        peer = context.wrap_socket(peer, server_hostname=name)
    return peer


def start(text, *route, **options):
    """Sends `text`, and keeps the connection for more()."""
    held[:] = [dial(*route, **options)]
    held[0].sendall(text.encode("latin-1"))


def more(until=None, text="", end=False):
    held[0].sendall(text.encode("latin-1"))
    if end:
        held[0].shutdown(socket.SHUT_WR)
    return read(held[0], until)


def send(text, *route, **options):
    start(text, *route, **options)
    return more()


def crowd(text, count):
    """Has `count` connections open before it reads from any."""
    peers = [dial() for _ in range(count)]
    for peer in peers:
        peer.sendall(text.encode())
    answers = []
    for peer in peers:
        with peer:
            answers.append(read(peer))
    return answers


def ask(over, server, messages):
    """The replies to DNS messages, in hexadecimal. A byte of junk goes first, and gets none."""
    peer = socket.socket(type=socket.SOCK_STREAM if over == "tcp" else socket.SOCK_DGRAM)
    peer.connect(server)
    for message in b"x", *messages:
        peer.send(len(message).to_bytes(2, "big") * (over == "tcp") + message)
    return [peer.recv(int.from_bytes(peer.recv(2), "big") if over == "tcp" else 512).hex()
            for _ in messages]


for line in sys.stdin:
    try:
        value = eval(line)
    except OSError as error:
        value = f"[{type(error).__name__}] {error}"
    print(json.dumps(value), flush=True)
