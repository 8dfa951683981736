"""The errors that real storage clients raise against a server on loopback are judged rightly."""

import functools
import io
import random

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import bucket

from resilient_loader import Recovery
from resilient_loader.core.outages import is_retried

NO_LOOK_UPS = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "no_proxy": "127.0.0.1"}
pytestmark = [pytest.mark.keeps_sockets, pytest.mark.shares(worker_env=NO_LOOK_UPS)]
MORE_THAN_QUICK_TRIES = Recovery().max_attempts + 1


def parquet(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def read_table(kind, address, _):
    return pq.ParquetFile("bucket/0", filesystem=bucket.client(kind, address)).read().num_rows


def renew_token(address, _):
    from google.auth.transport.requests import Request
    from google.oauth2.credentials import Credentials

    mock = dict.fromkeys(("refresh_token", "client_id", "client_secret"), "mock")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("google.auth._exponential_backoff.time.sleep", lambda _: None)
        Credentials(None, token_uri=f"http://{address}", **mock).refresh(Request())
    return 100


def first_batches(warm, kind, request, answers):
    """Before a loader's first batch, only what is surely an outage is waited out."""
    with bucket.serving(parquet({"id": range(100)}), **{request: answers}) as address:
        read = renew_token if kind == "token" else functools.partial(read_table, kind)
        rows = grain.MapDataset.range(1).to_iter_dataset().map(functools.partial(read, address))
        return list(warm(rows, worker_env=NO_LOOK_UPS))


@pytest.mark.sample(0, 2, 5, 8)
@pytest.mark.parametrize(
    ("kind", "request_", "status", "code"),
    [
        ("s3", "size", 400, "ExpiredToken"),
        ("s3", "data", 400, "ExpiredToken"),
        ("s3", "data", 503, "SlowDown"),
        ("s3", "data", 500, "InternalError"),
        ("s3", "size", 503, "SlowDown"),
        ("google", "size", 429, "rateLimitExceeded"),
        ("google", "size", 503, "backendError"),
        ("google", "data", 503, "backendError"),
        ("token", "token", 503, "temporarily_unavailable"),
    ],
)
def test_a_passing_failure_is_waited_out(warm, kind, request_, status, code):
    tries = 3 if kind == "token" else 1  # the client's own
    answers = [(status, code)] * MORE_THAN_QUICK_TRIES * tries
    assert first_batches(warm, kind, request_, answers) == [100]
    assert not answers and warm.events


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("kind", "request_", "status", "code", "said"),
    [
        ("s3", "size", 403, "AccessDenied", "ACCESS_DENIED"),
        ("google", "size", 403, "forbidden", "PERMISSION_DENIED"),
        ("token", "token", 400, "invalid_grant", "invalid_grant"),
    ],
)
def test_a_refusal_is_raised_at_once(warm, kind, request_, status, code, said):
    with pytest.raises(Exception, match=said):
        first_batches(warm, kind, request_, [(status, code)] * 99)
    assert not warm.events


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_no_error_of_corrupt_parquet_data_is_retried(codec):
    rng, errors = random.Random(0), []
    tokens = [np.array(rng.choices(range(500), k=30), np.int32) for _ in range(400)]
    whole = parquet({"tokens": tokens, "text": list(map(str, tokens))}, compression=codec)
    for _ in range(100):
        at = rng.randrange(4, len(whole) - 80)
        try:
            pq.ParquetFile(
                pa.BufferReader(whole[:at] + rng.randbytes(64) + whole[at + 64 :])
            ).read()
        except Exception as error:
            errors.append(error)
    assert any(type(error) is OSError for error in errors)
    assert [error for error in errors if is_retried(error, Recovery())] == []
