"""Usage: service_clients.py FUNCTION ARGUMENT...
Runs in a guest, with the packages of tests/clients/services. Prints what the clients saw, as JSON.
No client is given a key, a CA or a proxy: each finds what it needs as it would on any machine."""

import base64
import hashlib
import io
import json
import os
import queue
import sys
import zlib


def call_grpc(target):
    import grpc

    token = grpc.access_token_call_credentials(os.environ["TOKEN"])
    channel = grpc.secure_channel(
        target, grpc.composite_channel_credentials(grpc.ssl_channel_credentials(), token))

    def outcome(method, request, **options):
        try:
            return channel.unary_unary(method)(request, **options).decode()
        except grpc.RpcError as error:
            return [error.code().name, error.details()]

    said, call = channel.unary_unary("/test.Open/Say").with_call(b"hello")
    words, chatted = queue.Queue(), []
    answers = channel.stream_stream("/test.Open/Chat")(iter(words.get, None))
    for word in b"one", b"two":
        words.put(word)
        chatted.append(next(answers).decode())
    words.put(None)
    at_once = [channel.unary_unary("/test.Open/Say").future(b"%d" % n) for n in range(150)]
    return {
        "said": said.decode(), "trailers": dict(call.trailing_metadata()),
        "chatted": chatted + list(answers),
        "at_once": [int(future.result().split()[0]) for future in at_once],
        "counted": list(map(int, channel.unary_stream("/test.Open/Count")(b"300"))),
        "size": int(channel.stream_unary("/test.Open/Size")(iter([bytes(1 << 20)] * 3))),
        "packed": outcome("/test.Open/Packed", b"a", compression=grpc.Compression.Gzip),
        "failed": outcome("/test.Open/Fail", b""), "denied": outcome("/test.Admin/Say", b""),
    }


def aws_client(service, url, **config):
    import boto3
    from botocore.config import Config

    return boto3.client(service, "us-east-1", endpoint_url=url, config=Config(
        retries={"total_max_attempts": 1}, read_timeout=600, **config))


def aws_outcome(call, **arguments):
    from botocore.exceptions import ClientError

    try:
        return call(**arguments)["ResponseMetadata"]["HTTPStatusCode"]
    except ClientError as error:
        return error.response["Error"]["Code"]


def put_signed_chunks(url, data, trailer):
    """As the Java SDK and MinIO's client send. The signatures that are replaced may be any."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.httpsession import URLLib3Session
    from botocore.session import Session

    mark, kind = b";chunk-signature=" + b"0" * 64 + b"\r\n", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
    pieces = [data[at:at + 300000] for at in range(0, len(data), 300000)]
    body = b"".join(b"%x%s%s\r\n" % (len(piece), mark, piece) for piece in pieces) + b"0" + mark
    headers = {"Content-Encoding": "aws-chunked", "X-Amz-Decoded-Content-Length": str(len(data)),
               "X-Amz-Content-SHA256": kind + "-TRAILER" * trailer}
    if trailer:
        headers["X-Amz-Trailer"] = "x-amz-checksum-crc32"
        body += b"x-amz-checksum-crc32:%s\r\nx-amz-trailer-signature:%s\r\n" % (
            base64.b64encode(zlib.crc32(data).to_bytes(4, "big")), b"0" * 64)
    request = AWSRequest("PUT", url, headers, body + b"\r\n")
    SigV4Auth(Session().get_credentials(), "s3", "us-east-1").add_auth(request)
    answer = URLLib3Session(os.environ["AWS_CA_BUNDLE"], timeout=600).send(request.prepare())
    assert answer.status_code == 200, answer.text


def call_s3(url, temporary_url, wrong_url):
    data, odd = hashlib.shake_128(b"data").digest(700000), "a b/ü+=&%41(x)~*.txt"
    s3, kinds = aws_client("s3", url), []
    s3.meta.events.register("before-send.s3.PutObject", lambda request, **_: kinds.append(
        request.headers["X-Amz-Content-SHA256"].decode()))
    s3.create_bucket(Bucket="bucket")
    s3.put_object(Bucket="bucket", Key=odd, Body=data, Metadata={"note": "two  spaces"})
    for name, signs in ("signed", True), ("unsigned", False):
        other = aws_client("s3", url, request_checksum_calculation="when_required",
                           s3={"payload_signing_enabled": signs})
        other.meta.events.register("before-send.s3.PutObject", lambda request, **_: kinds.append(
            request.headers["X-Amz-Content-SHA256"].decode()))
        other.put_object(Bucket="bucket", Key=name, Body=io.BytesIO(data))
    for name, trailer in ("chunks", False), ("trailer", True):
        put_signed_chunks(f"{url}/bucket/{name}", data, trailer)
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket="bucket")["Contents"]]
    large, copy = data * 13, io.BytesIO()
    s3.upload_fileobj(io.BytesIO(large), "bucket", "large")
    s3.download_fileobj("bucket", "large", copy)
    second = s3.get_object(Bucket="bucket", Key="large", PartNumber=2)["Body"].read()
    return {
        "in_parts": [copy.getvalue() == large, second == large[8 << 20:]],
        "kinds": [kind.replace(hashlib.sha256(data).hexdigest(), "hash") for kind in kinds],
        "intact": [key for key in keys
                   if s3.get_object(Bucket="bucket", Key=key)["Body"].read() == data],
        "range": s3.get_object(Bucket="bucket", Key=odd, Range="bytes=5000-5009")["Body"].read()
        == data[5000:5010],
        "found": s3.list_objects_v2(Bucket="bucket", Prefix="a b/ü+=&")["KeyCount"],
        "iam": aws_outcome(aws_client("iam", url).list_users),
        "temporary": aws_outcome(aws_client("s3", temporary_url).list_objects_v2, Bucket="bucket"),
        "wrong": aws_outcome(aws_client("s3", wrong_url).list_objects_v2, Bucket="bucket"),
    }


def call_aws(url):
    name, functions = "arn:aws:lambda:us-east-1:123456789012:function:f", aws_client("lambda", url)
    return [aws_outcome(functions.invoke, FunctionName=name, Payload=bytes(3 << 20)),
            aws_outcome(functions.list_functions, Marker="a b+c/=ü", MaxItems=5),
            aws_outcome(aws_client("dynamodb", url).list_tables)]


def call_openai(url):
    import openai

    stream = openai.OpenAI(base_url=url).chat.completions.create(
        model="m", messages=[{"role": "user", "content": "Hi"}], stream=True)
    return [chunk.choices[0].delta.content for chunk in stream]


def call_anthropic(url):
    import anthropic

    stream = anthropic.Anthropic(base_url=url).messages.create(
        model="m", max_tokens=9, messages=[{"role": "user", "content": "Hi"}], stream=True)
    return [event.delta.text for event in stream]


for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[variable]
print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
