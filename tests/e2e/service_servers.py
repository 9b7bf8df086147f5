"""Usage: service_servers.py grpc|aws PEM
Runs on the host, with the packages of tests/clients/services. Prints its port, and then serves on
loopback until its stdin ends. PEM has its certificate and key."""

import http.server
import json
import os
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def serve_grpc(pem):
    """Only for a caller with $TOKEN, which its answers and trailers give back."""
    import grpc

    def admit(context):
        sent = dict(context.invocation_metadata()).get("authorization", "")
        if sent != f"Bearer {os.environ['TOKEN']}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
        context.set_trailing_metadata([("seen", sent)])
        return sent.encode()

    def chat(requests, context):
        sent = admit(context)
        yield from (request + b" " + sent for request in requests)

    def packed(request, context):
        context.set_compression(grpc.Compression.Gzip)
        return request.replace(b"?", admit(context)) * 1000

    unary = grpc.unary_unary_rpc_method_handler
    methods = {
        "Say": unary(lambda request, context: request + b" " + admit(context)),
        "Fail": unary(lambda _, context: context.abort(grpc.StatusCode.NOT_FOUND,
                                                       f"none for {admit(context).decode()}")),
        "Packed": unary(packed),
        "Count": grpc.unary_stream_rpc_method_handler(
            lambda request, context: (b"%d" % n for n in range(admit(context) and int(request)))),
        "Size": grpc.stream_unary_rpc_method_handler(
            lambda requests, context: admit(context) and b"%d" % sum(map(len, requests))),
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
    }
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(name, methods)
                                                 for name in ("test.Open", "test.Admin")])
    text = Path(pem).read_bytes()
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(text, text)]))
    server.start()
    return server, port


class Aws(http.server.BaseHTTPRequestHandler):
    """Any service but S3. Has botocore sign each request with the key in $KEY, and compares."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def is_signed(self, body):
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        key = json.loads(os.environ["KEY"])
        parts = dict(part.strip().split("=") for part in
                     self.headers["Authorization"].removeprefix("AWS4-HMAC-SHA256").split(","))
        name, _, region, service, _ = parts["Credential"].split("/")
        signed = {each: self.headers[each] for each in parts["SignedHeaders"].split(";")}
        url = f"https://{self.headers['Host']}{self.path}"
        request = AWSRequest(self.command, url, signed, body)
        request.context["timestamp"] = signed["x-amz-date"]
        signer = SigV4Auth(Credentials(name, key["SecretAccessKey"]), service, region)
        text = signer.string_to_sign(request, signer.canonical_request(request))
        return (name, signed.get("x-amz-security-token"), parts["Signature"]) == (
            key["AccessKeyId"], key["SessionToken"], signer.signature(text, request))

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        valid = "Authorization" in self.headers and self.is_signed(body)
        self.send_response(200 if valid else 403)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    do_POST = do_GET


def serve_aws(pem):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Aws)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    server.socket = context.wrap_socket(server.socket, True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server, server.server_port


running, number = {"grpc": serve_grpc, "aws": serve_aws}[sys.argv[1]](sys.argv[2])
print(number, flush=True)
sys.stdin.read()
