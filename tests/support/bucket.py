"""A server on loopback that Arrow's S3 and Google clients, and google.auth, take for their own."""

import contextlib
import datetime
import http.server
import json
import threading


class Bucket(http.server.BaseHTTPRequestHandler):
    """Every object has the server's `data`. `failures` lists answers to "size" and "data"."""

    def do_GET(self):
        data, is_google = self.server.data, self.path.startswith(("/storage/", "/download/"))
        asks_size = self.command == "HEAD" or (is_google and "alt=media" not in self.path)
        if failures := self.server.failures.get("size" if asks_size else "data"):
            status, code = failures.pop()
            as_json = json.dumps({"error": {"code": status, "message": code}})
            as_xml = f"<Error><Code>{code}</Code><Message>no</Message></Error>"
            return self.answer(status, (as_json if is_google else as_xml).encode())
        if is_google and asks_size:
            return self.answer(200, json.dumps({"size": len(data), "generation": 1}).encode())
        if not (span := self.headers.get("Range")):
            return self.answer(200, data)
        first, last = span.removeprefix("bytes=").split("-")
        first, last = int(first), int(last or len(data) - 1)
        self.answer(206, data[first : last + 1], f"bytes {first}-{last}/{len(data)}")

    do_HEAD = do_GET

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if failures := self.server.failures.get("token"):
            status, code = failures.pop()
            return self.answer(status, json.dumps({"error": code}).encode())
        self.answer(200, b'{"access_token": "mock", "expires_in": 3600}')

    def answer(self, status, body, span=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if span:
            self.send_header("Content-Range", span)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(data, /, **failures):
    """Read it from another process: Google's client may keep the GIL while it waits."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.data, server.failures = data, failures
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def client(kind, address):
    """Anonymous, so that it looks for no credentials, and with no retries of its own."""
    from pyarrow import fs

    options = {"anonymous": True, "endpoint_override": address, "scheme": "http"}
    if kind == "google":
        return fs.GcsFileSystem(**options, retry_time_limit=datetime.timedelta(milliseconds=1))
    once = fs.AwsStandardS3RetryStrategy(max_attempts=1)
    return fs.S3FileSystem(**options, region="us-east-1", retry_strategy=once)
