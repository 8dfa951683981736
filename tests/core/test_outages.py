"""Passing failures of storage are waited out by default. Lasting ones, and bugs, stop at once."""

import contextlib
import gzip
import http.client
import http.server
import io
import os
import subprocess
import tarfile
import threading
import types
import urllib.request

import aiohttp
import fsspec
import grain
import numpy as np
import pyarrow.parquet
import pytest
import urllib3
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from support import streamed
from support.helpers import assert_same, plain_stream, take, wait_for
from support.keepers import Positioned
from support.parts import INLINE

from resilient_loader import FastForward, Fault, Recovery, ResilientLoader
from resilient_loader.core.outages import is_retried

pytestmark = pytest.mark.keeps_sockets
ex = grain.experimental
MORE_THAN_QUICK_TRIES = Recovery().max_attempts + 1


def error_of(module, name, *arguments, **attributes):
    """Stands for a class of a library that need not be installed."""
    error = type(name, (Exception,), {"__module__": module})(*arguments)
    vars(error).update(attributes)
    return error


def raised_by(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return caught.value


def wrapped(outer, inner, *, explicit):
    with pytest.raises(type(outer)) as caught:
        try:
            raise inner
        except Exception:
            if explicit:
                raise outer from inner
            raise outer  # noqa: B904
    return caught.value


def bug_in_a_fallback():
    try:
        raise FileNotFoundError
    except OSError:
        int("no number")


def boto(status, code):
    response = {"ResponseMetadata": {"HTTPStatusCode": status}}
    return error_of("botocore.exceptions", "ClientError", f"({code})", response=response)


def cut_tar():
    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo("a")).size = 9000
        tar.addfile(member, io.BytesIO(bytes(9000)))
    with tarfile.open(fileobj=io.BytesIO(whole.getvalue()[:3000]), mode="r|") as tar:
        tar.extractfile(tar.next()).read()


def test_what_may_pass_is_retried(tmp_path):
    errors = [
        raised_by(lambda: ArrayRecordReader(str(tmp_path / "away")).read([0])),
        raised_by(pyarrow.parquet.ParquetFile, str(tmp_path / "away")),
        raised_by(cut_tar),
        raised_by(gzip.decompress, gzip.compress(bytes(999))[:15]),
        subprocess.CalledProcessError(-9, "cat"),
        http.client.IncompleteRead(b"", 100),
        aiohttp.ServerDisconnectedError(),
        urllib3.exceptions.ProtocolError("Connection broken"),
        error_of("gcsfs.retry", "HttpError", code=503),
        error_of("google.auth.exceptions", "TransportError"),
        error_of("tensorflow.python.framework.errors_impl", "UnavailableError"),
        error_of("httpx", "HTTPStatusError", response=types.SimpleNamespace(status_code=429)),
        error_of("botocore.exceptions", "ConnectionError"),
        boto(400, "RequestTimeout"),
        ValueError("ABORTED: All 1 retry attempts failed: Service Unavailable [HTTP code 503]"),
        wrapped(RuntimeError("no record"), boto(503, "SlowDown"), explicit=False),
        wrapped(KeyError("no record"), TimeoutError(), explicit=True),
        ExceptionGroup("reads", [ConnectionResetError()]),
        OSError("When reading key 'span_corruption/x': AWS Error NETWORK_CONNECTION"),
        subprocess.CalledProcessError(18, ["curl", "-sf", "url"]),
    ]
    assert [error for error in errors if not is_retried(error, Recovery())] == []
    assert [e for e in errors if is_retried(e, Recovery(retry_on=(ValueError,)))] == [errors[14]]


def test_what_lasts_and_bugs_are_not(tmp_path):
    image = pytest.importorskip("PIL.Image")
    (junk := tmp_path / "junk").write_bytes(b"x" * 200_000)
    image.new("RGB", (99, 99)).save(jpeg := io.BytesIO(), "JPEG")
    errors = [
        raised_by(image.open, junk),
        raised_by(lambda: image.open(io.BytesIO(jpeg.getvalue()[:-90])).load()),
        raised_by(gzip.decompress, b"junk"),
        raised_by(lambda: ArrayRecordReader(str(junk)).read([0])),
        raised_by(pyarrow.parquet.ParquetFile, str(junk)),
        raised_by(open, tmp_path),
        OSError("Couldn't deserialize thrift: don't know what type"),
        OSError("Forbidden: b/bucket/o/file"),
        wrapped(PermissionError("denied"), boto(403, "AccessDenied"), explicit=True),
        raised_by(bug_in_a_fallback),
        OSError("zlib inflate failed: invalid block type"),
        subprocess.CalledProcessError(-11, "decoder"),
        error_of("mine", "TransportError"),
        ValueError("a bad record"),
    ]
    assert [error for error in errors if is_retried(error, Recovery())] == []


@contextlib.contextmanager
def until_it_was_retried(warm, end):
    """Ends the outage once it has cost more tries than a wrong path would get."""
    before, over = len(warm.seen(Fault)), threading.Event()

    def watch():
        wait_for(lambda: over.is_set() or len(warm.seen(Fault)) - before >= MORE_THAN_QUICK_TRIES)
        end()

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
    assert len(warm.seen(Fault)) - before >= MORE_THAN_QUICK_TRIES


def array_records(folder):
    paths = [str(folder / f"{number}.array_record") for number in range(2)]
    for number, path in enumerate(paths):
        writer = ArrayRecordWriter(path, "group_size:1")
        for row in range(300):
            writer.write(b"%d" % (300 * number + row))
        writer.close()
    source = grain.sources.ArrayRecordDataSource(paths)
    return paths, grain.MapDataset.source(source).map(int).to_iter_dataset(INLINE).batch(10)


def parquet(folder):
    paths = streamed.write_files(folder, [300, 300, 300, 300])
    files = ex.InterleaveIterDataset(list(map(ex.ParquetIterDataset, paths)), cycle_length=1)
    return paths, files.map(lambda row: row["id"]).batch(10)


@pytest.mark.sample(0, 5)
@pytest.mark.parametrize("make", [array_records, parquet])
@pytest.mark.parametrize("when", ["within a pass", "at a later pass", "in a resume"])
def test_an_outage_of_real_files_is_waited_out(warm, tmp_path, make, when):
    paths, pipeline = make(tmp_path)
    expected, loader = plain_stream(pipeline)[0], warm.loader(pipeline)
    iterator = iter(loader)
    batches, path = take(iterator, 2), paths[-1 if when == "within a pass" else 0]
    if when == "at a later pass":
        take(iterator)
    elif when == "in a resume":
        iterator.set_state(iterator.get_state())  # the trainer opens files for its first check only
    os.rename(path, tmp_path / "away")
    with until_it_was_retried(warm, lambda: os.rename(tmp_path / "away", path)):
        if when == "at a later pass":
            batches, iterator = [], iter(loader)
        elif when == "in a resume" and make is array_records:
            state, iterator = iterator.get_state(), warm(pipeline)
            iterator.set_state(state)
        elif when == "in a resume":
            iterator.set_state(iterator.get_state())
        assert_same(batches + take(iterator), expected)
    assert not warm.seen(FastForward)


def test_a_state_is_restored_while_its_files_are_away(warm, tmp_path):
    paths, pipeline = parquet(tmp_path)
    expected, states = plain_stream(pipeline)
    os.rename(paths[0], tmp_path / "away")
    (iterator := warm(pipeline)).set_state(states[5])
    iterator.start_prefetch()
    wait_for(lambda: warm.seen(Fault))
    os.rename(tmp_path / "away", paths[0])
    assert_same(take(iterator), expected[5:])


def test_a_factory_waits_at_a_later_pass(warm):
    errors = []

    def factory(shard):
        if errors:
            raise errors.pop()
        return grain.MapDataset.range(4).batch(2)

    loader = warm.loader(factory)
    first = take(iter(loader))
    errors += [TimeoutError(), TimeoutError()]
    assert_same(take(iter(loader)), first)
    assert not errors


@contextlib.contextmanager
def server(answers):
    """On loopback. It gives each of `answers` once, and then its path as the body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer, body = answers.pop(0) if answers else 200, self.path[1:].encode()
            self.send_response(200 if answer == "short" else answer)
            self.send_header("Content-Length", str(len(body) + 9 * (answer == "short")))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        (thread := threading.Thread(target=running.serve_forever, args=(0.01,))).start()
        try:
            yield f"http://127.0.0.1:{running.server_port}"
        finally:
            running.shutdown()
            thread.join()


def by_urllib(url):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()


def by_fsspec(url):
    return fsspec.filesystem("http").cat_file(url)


def fetching(fetch, url):
    return (
        grain.MapDataset.range(12).to_iter_dataset(INLINE).map(lambda n: int(fetch(f"{url}/{n}")))
    )


@pytest.mark.parametrize("fetch", [by_urllib, by_fsspec])
def test_a_server_that_answers_503_429_and_a_short_body_costs_no_record(warm, fetch):
    answers = [503, 503, 429, 429, 503, 200, 200, "short"]  # also before the first batch
    with server(answers) as url:
        assert take(warm(fetching(fetch, url))) == list(range(12))
    assert not answers and len(warm.seen(Fault)) == 6


@pytest.mark.parametrize("fetch", [by_urllib, by_fsspec])
def test_a_403_is_raised_at_once(warm, fetch):
    with server([200, 200, 403]) as url, pytest.raises(Exception, match="403"):
        take(warm(fetching(fetch, url)))
    assert not warm.seen(Fault)


class Blips(Positioned):
    """Fails in `where` while a file of that name exists; with `once`, it removes the file."""

    def __init__(self, folder, error, *, once):
        super().__init__(stop=9000)
        self.folder, self.error, self.once = folder, error, once

    def pass_by(self, where):
        if (switch := self.folder / where).exists():
            if self.once:
                switch.unlink()
            raise self.error

    def state_dict(self):
        self.pass_by("state_dict")
        return super().state_dict()

    def load_state_dict(self, state):
        self.pass_by("load_state_dict")
        super().load_state_dict(state)


@pytest.mark.sample(0, 2)
@pytest.mark.parametrize(
    ("where", "error"),
    [
        ("state_dict", TimeoutError()),
        ("load_state_dict", TimeoutError()),
        ("load_state_dict", KeyError()),
    ],
)
def test_an_outage_costs_no_bookmark(warm, tmp_path, where, error):
    source = Blips(tmp_path, error, once=type(error) is KeyError)
    iterator = warm(grain.MapDataset.source(source).to_iter_dataset(INLINE).batch(100))
    take(iterator, 15)
    (tmp_path / where).touch()
    iterator.set_state(iterator.get_state())
    outage = until_it_was_retried(warm, (tmp_path / where).unlink)
    with contextlib.nullcontext() if source.once else outage:
        for step in range(15, 90):
            assert next(iterator)[0] == 100 * step + 1
            assert iterator.get_state()["resilient_loader"]["lanes"][0]["bookmark"]
    assert not (tmp_path / where).exists() and not warm.seen(FastForward)


class Pages:
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 400

    def __getitem__(self, key):
        if key > 200 and (self.folder / "down").exists():
            page = np.memmap(self.folder / "page", np.int32, "w+", shape=1024)
            os.truncate(self.folder / "page", 0)
            return np.array(page)
        return key


def test_sigbus_on_a_mapped_file_is_waited_out(warm, tmp_path):
    iterator = warm(grain.MapDataset.source(Pages(tmp_path)).to_iter_dataset(INLINE).batch(4))
    (tmp_path / "down").touch()
    with until_it_was_retried(warm, (tmp_path / "down").unlink):
        assert np.concatenate(take(iterator)).tolist() == list(range(400))
    assert all("SIGBUS" in fault.message for fault in warm.seen(Fault))


class Refuses:
    def __len__(self):
        return 9

    def __getitem__(self, key):
        return 1 // key


def test_only_a_sources_error_says_how_to_have_it_retried(warm):
    source, transform = (
        grain.MapDataset.source(Refuses()),
        grain.MapDataset.range(9).map(lambda n: 1 // n),
    )
    notes = [" ".join(raised_by(next, warm(d)).__notes__) for d in (source, transform)]
    assert ["Recovery(retry_on=(OSError, ZeroDivisionError))" in n for n in notes] == [True, False]


@pytest.mark.hugging_face
@pytest.mark.parametrize(
    ("folder", "given", "seconds"),
    [("hf://datasets/a/b", 300, 1500), ("hf://a", 9, 9), ("/a", 300, 300)],
)
def test_a_stream_from_the_hub_outwaits_a_rate_limit_by_default(tmp_path, folder, given, seconds):
    rows = streamed.load(streamed.write_files(tmp_path, [1]), tmp_path)
    rows._ex_iterable.kwargs["files"] = [f"{folder}/part.parquet"]  # it is never read
    loader = ResilientLoader(ex.HFIterDataset(rows), recovery=Recovery(stall_timeout=given))
    with iter(loader) as iterator:
        assert iterator._resources.opener._limits.stall_timeout == seconds
