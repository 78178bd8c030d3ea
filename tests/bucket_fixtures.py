"""An S3 server on this machine, which checks signatures, and can be slow and unreliable."""

import json
import logging
import socket
import threading
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from urllib.parse import parse_qs

import pytest

PAGE = 7


class Server:
    def __init__(self):
        import boto3
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.application = DomainDispatcherApplication(create_backend_app)
        self.http = make_server("127.0.0.1", 0, self.answer, threaded=True)
        self.address, self.lock = f"http://127.0.0.1:{self.http.server_port}", threading.Lock()
        self.reset()
        threading.Thread(target=self.http.serve_forever, daemon=True).start()

        place = {"endpoint_url": self.address, "region_name": "us-east-1"}
        admin = boto3.client("iam", **place, aws_access_key_id="a", aws_secret_access_key="b")
        user, allow = uuid.uuid4().hex, {"Effect": "Allow", "Action": "s3:*", "Resource": "*"}
        admin.create_user(UserName=user)
        policy = json.dumps({"Version": "2012-10-17", "Statement": [allow]})
        admin.put_user_policy(UserName=user, PolicyName="all", PolicyDocument=policy)
        key = admin.create_access_key(UserName=user)["AccessKey"]
        self.key_id, self.secret = key["AccessKeyId"], key["SecretAccessKey"]
        self.client = boto3.client(
            "s3", **place, aws_access_key_id=self.key_id, aws_secret_access_key=self.secret
        )

    def reset(self):
        self.reads, self.ranges, self.pages = Counter(), [], 0
        self.delay = self.active = self.most_at_once = 0
        self.drops = lambda key: False  # Whether to hang up halfway through this object.
        self.hides = lambda key: False  # Whether to list it, and then not have it.
        self.refuses = lambda key: None  # A status and a code, for a key or a listing's prefix.

    def upload(self, folder):
        """A new bucket that holds the folder. Returns the folder's URL."""
        self.client.create_bucket(Bucket=(bucket := uuid.uuid4().hex))
        for path in sorted(folder.rglob("*")):
            key = path.relative_to(folder.parent).as_posix() + "/" * path.is_dir()
            self.put(f"s3://{bucket}/{key}", b"" if path.is_dir() else path.read_bytes())
        self.reset()
        return f"s3://{bucket}/{folder.name}"

    def put(self, url, data):
        _, _, bucket, key = url.split("/", 3)
        if data is None:
            self.client.delete_object(Bucket=bucket, Key=key)
        else:
            self.client.put_object(Bucket=bucket, Key=key, Body=data)

    def answer(self, environ, start_response):
        key = environ["PATH_INFO"].lstrip("/").partition("/")[2]
        if refusal := self.refuses(key or parse_qs(environ["QUERY_STRING"]).get("prefix", [""])[0]):
            start_response(f"{refusal[0]} Refused", [("Content-Type", "application/xml")])
            body = f"<Error><Code>{refusal[1]}</Code><Message>No.</Message></Error>"
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [body.encode()]
        if environ["REQUEST_METHOD"] != "GET" or not key:
            query = environ["QUERY_STRING"]
            self.pages += "list-type" in query and "max-keys" not in query
            return self.application(environ, start_response)
        with self.lock:
            self.reads[key] += 1
            self.ranges.append(environ.get("HTTP_RANGE"))
            self.active += 1
            self.most_at_once = max(self.most_at_once, self.active)
        time.sleep(self.delay)
        with self.lock:
            self.active -= 1
        if self.hides(key):
            start_response("404 Not Found", [("Content-Type", "application/xml")])
            return [b"<Error><Code>NoSuchKey</Code><Message>No such key.</Message></Error>"]
        body = b"".join(self.application(environ, start_response))
        return _half_of(body, environ["werkzeug.socket"]) if self.drops(key) else [body]


def _half_of(body, connection):
    yield body[: len(body) // 2]
    connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def checking_signatures():
    from moto.core import enable_iam_authentication

    with enable_iam_authentication():
        yield


@pytest.fixture(scope="module")
def server():
    started = Server()
    yield started
    started.http.shutdown()


@pytest.fixture
def s3(server, monkeypatch, tmp_path):
    """The server, with the environment set as a user would set it."""
    own = {"ENDPOINT_URL": server.address, "ACCESS_KEY_ID": server.key_id, "MAX_ATTEMPTS": "1"}
    own |= {"SECRET_ACCESS_KEY": server.secret, "DEFAULT_REGION": "us-east-1"}
    own |= {"EC2_METADATA_DISABLED": "true", "SESSION_TOKEN": ""}
    own |= dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], str(tmp_path / "none"))
    for name, value in own.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", str(PAGE))
    monkeypatch.setattr("stoker.readers.bucket.WAITS_S", (0, 0))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    server.reset()
    return server
