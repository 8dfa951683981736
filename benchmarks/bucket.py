"""A folder served on loopback as an S3 bucket that takes 30 ms to answer."""

import contextlib
import http.server
import multiprocessing
import os
import time
from collections.abc import Iterator
from typing import Any

LATENCY_SECONDS = 0.03
_ADDRESS = "BENCHMARK_BUCKET"  # the environment variable that tells contenders where it is


class _Objects(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    folder: str

    def do_HEAD(self) -> None:
        self._begin(200, os.path.getsize(self.folder + self.path))

    def do_GET(self) -> None:
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self._begin(206, size := last + 1 - first)
        with open(self.folder + self.path, "rb") as file:
            self.connection.sendfile(file, first, size)

    def _begin(self, status: int, size: int) -> None:
        time.sleep(LATENCY_SECONDS)
        self.send_response_only(status)
        self.send_header("Content-Length", str(size))
        self.end_headers()


@contextlib.contextmanager
def serving(folder: str) -> Iterator[None]:
    _Objects.folder = folder
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Objects) as server:
        server.handle_error = lambda *_: None  # a contender that ends hangs up
        os.environ[_ADDRESS] = f"127.0.0.1:{server.server_port}"
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        (
            process := multiprocessing.get_context("fork").Process(target=server.serve_forever)
        ).start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def filesystem() -> Any:
    from pyarrow.fs import S3FileSystem

    address = os.environ[_ADDRESS]
    return S3FileSystem(anonymous=True, endpoint_override=address, scheme="http", region="local")
