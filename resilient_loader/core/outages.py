"""Tells a passing failure of storage from a lasting one, and from a bug.

It goes by the names of classes and by their messages, so it imports none of the libraries.
"""

import dis
import enum
import itertools
import re
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from resilient_loader.core.restarts import backoff
from resilient_loader.errors import LoaderError
from resilient_loader.options import Recovery

_T = TypeVar("_T")


class Prospect(enum.Enum):
    OUTAGE = "the storage is there, and has failed for now"
    MAY_PASS = "so may a wrong path or host fail"
    PERMANENT = "the data is corrupt, or access is denied"
    UNKNOWN = "it is no error of storage"


# Of any library's class or its bases. httpx, google.auth and botocore share several.
_PASSING_CLASSES = re.compile(
    r"(aiohttp|botocore|gcsfs|google|http|httpcore2?|httpx2?|huggingface_hub|tensorflow|urllib3)\."
    r"(Transport|Network|(Remote)?Protocol|ClientConnection|ClientPayload|Connection|HTTPClient|SSL"
    r"|IncompleteRead|BadStatusLine|Timeout|MaxRetry|Retry|CredentialRetrieval|Checksum|XetDownload"
    r"|Unavailable|DeadlineExceeded|Aborted|NotFound)(Error|Exception)?"
)
_PERMANENT_CLASSES = re.compile(
    r"builtins\.(IsADirectory|NotADirectory)Error|gzip\.BadGzipFile|requests\.(Invalid|Missing).*"
    r"|http(x|core)2?\.(UnsupportedProtocol|LocalProtocolError)|huggingface_hub\.(Gated|Offline).*"
)
# ArrayRecord and TensorStore raise plain errors, and a reader finds a cut pipe's data cut short.
_PASSING_TEXT = re.compile(
    r"\b(open|p?read|fstat|lseek)\(\) failed: (?!Is a dir)|\[OS error \d+|Retry policy exhausted"
    r"|^(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED)\b|^Compressed file ended before"
    r"|^(unexpected end of data|empty file|truncated header)$"
    r"|^Command .*(<Signals.SIG(KILL|PIPE|TERM)|\b(curl|wget|gsutil|gcloud|aws)\b.* non-zero)"
)
# What Arrow, gcsfs and decoders say in an `OSError` that has no number.
_PERMANENT_TEXT = re.compile(
    r"^Forbidden|ACCESS_DENIED|PERMISSION_DENIED|\b[Cc]orrupt(ed)? \w|Couldn't deserialize"
    r"|([Dd]ecompress(ion)?|inflate|checksum verification) failed|^Invalid data stream"
)
# An expired token on a HEAD is a 400 with no body.
_THROTTLED = re.compile(
    r"RequestTimeout|Throttl|SlowDown|ExpiredToken|TokenRefreshRequired|Invalid Credentials"
    r"|status 400\) during HeadObject|\(400\) when calling the HeadObject"
)
# Arrow's clients often give no status. Google's says UNAVAILABLE for a 429 and a 5xx.
_ARROWS_OUTAGES = re.compile(
    r"AWS Error (SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT)"
    r'|google::cloud::Status\((?s:.*("code": ?(408|429|5\d\d)\b|Invalid Credentials))'
)
# Any other `OSError` that Arrow raises with no number is a decoder's.
_ARROWS_STORAGE = re.compile(
    r"AWS Error|google::cloud|Azure|HDFS|curl|\[errno \d|Python exception|but only got"
)


def prospect(error: BaseException) -> Prospect:
    """The outermost exception that says something definite decides, and then any `OSError`."""
    found = [_of_one(one) for one in itertools.islice(_chain(error), 20)]
    definite = (one for one in found if one in (Prospect.OUTAGE, Prospect.PERMANENT))
    return next(definite, Prospect.MAY_PASS if Prospect.MAY_PASS in found else Prospect.UNKNOWN)


def _of_one(error: BaseException) -> Prospect:
    text = traceback.format_exception_only(error)[0].partition(": ")[2].strip()
    classes = [f"{c.__module__.partition('.')[0]}.{c.__name__}" for c in type(error).__mro__]
    # aiohttp gives its parser's errors the code 400, which no server has sent.
    if "aiohttp.HttpProcessingError" not in classes and (status := _http_status(error, text)):
        passes = status in (408, 429, 499, 500, 502, 503, 504) or status > 505
        return Prospect.OUTAGE if passes or _THROTTLED.search(text) else Prospect.PERMANENT
    modules = [
        one.f_globals.get("__name__", "") for one, _ in traceback.walk_tb(error.__traceback__)
    ]
    library = modules[-1].partition(".")[0] if modules else ""
    # That is all that Arrow says if Google's storage gives an object's size, and then not its data.
    is_refused = library == "pyarrow" and text == "I/O operation on closed file"
    is_retryable = "google.GoogleAuthError" in classes and getattr(error, "retryable", False)
    if is_refused or is_retryable or _ARROWS_OUTAGES.search(text):
        return Prospect.OUTAGE
    if any(map(_PERMANENT_CLASSES.fullmatch, classes)) or "Status(PERMISSION_DENIED" in text:
        return Prospect.PERMANENT
    if isinstance(error, OSError) and error.errno is None and type(error) is not FileNotFoundError:
        is_arrows = library == "pyarrow" and not _ARROWS_STORAGE.search(text)
        if is_arrows or library == "PIL" or _PERMANENT_TEXT.search(text):
            return Prospect.PERMANENT
    if isinstance(error, ConnectionResetError | ConnectionAbortedError | TimeoutError):
        return Prospect.OUTAGE
    may_pass = any(map(_PASSING_CLASSES.fullmatch, classes)) or _PASSING_TEXT.search(text)
    return Prospect.MAY_PASS if may_pass or isinstance(error, OSError) else Prospect.UNKNOWN


def _http_status(error: Any, text: str) -> int | None:
    response = getattr(error, "response", None)
    found = [
        getattr(one, name, None)
        for one in (error, response)
        for name in ("status", "status_code", "code")
    ]
    if isinstance(response, dict):  # botocore's
        found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    found += map(int, re.findall(r"HTTP (?:code|status) (\d{3})", text))
    return next((one for one in found if isinstance(one, int) and 400 <= one < 600), None)


def _chain(error: BaseException) -> Iterator[BaseException]:
    yield error
    if inner := error.__cause__ or _wrapped(error):
        yield from _chain(inner)
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield from _chain(member)


def _wrapped(error: BaseException) -> BaseException | None:
    """What was being handled, if the handler's own `raise` gave `error`, and no call within it."""
    handled, last = error.__context__, error.__traceback__
    if error.__suppress_context__ or not (handled and handled.__traceback__ and last):
        return None
    while last.tb_next:
        last = last.tb_next
    is_raise = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return handled if is_raise and last.tb_frame is handled.__traceback__.tb_frame else None


def is_retried(error: BaseException, recovery: Recovery) -> bool:
    if recovery.retry_on is not None:
        return isinstance(error, recovery.retry_on)
    return isinstance(error, Exception) and prospect(error) in (Prospect.OUTAGE, Prospect.MAY_PASS)


def patiently(call: Callable[[], _T], recovery: Recovery) -> _T:
    """Retry through an outage one of the trainer's own few reads, such as a source's length."""
    deadline, failures = time.monotonic() + recovery.retry_for, 0
    while True:
        try:
            return call()
        except Exception as error:
            left = deadline - time.monotonic()
            if left <= 0 or isinstance(error, LoaderError) or not is_retried(error, recovery):
                raise
            time.sleep(min(backoff(failures := failures + 1), left))
