"""Whether a file that is opened again has the contents that were read from it."""

import os
import stat

import xxhash

from resilient_loader.core.adapter import data_changed

_END_BYTES = 4096
_FOOTER = "footer "
ORDER = "#"
"""In the contents of a dataset that is read by key, a digest of its first keys follows this."""


def of_file(path: str, size: int | None = None) -> str:
    """A file's size, and a digest of both ends of that many bytes; "" if it is no local file."""
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            return ""
        size = status.st_size if size is None else size
        count = min(size, _END_BYTES)
        with open(path, "rb", buffering=0) as file:
            ends = file.read(count) + os.pread(file.fileno(), count, size - count)
    except (OSError, ValueError):  # an outage shows when the file is read
        return ""
    return f"{size} {xxhash.xxh3_64_hexdigest(ends)}"


def check_file(path: str, then: str) -> None:
    """A file may have grown at its end, as a log does."""
    then = then.partition(ORDER)[0]
    if then[:1].isdigit() and of_file(path, int(then.partition(" ")[0])) not in ("", then):
        raise data_changed(f"the file {path} has been changed or replaced")


def of_footer(path: str, sizes: list[tuple[int, int]], then: str) -> str:
    """A digest of the row groups' rows and bytes, for a Parquet file that is not local."""
    now = _FOOTER + xxhash.xxh3_64_hexdigest(repr(sizes).encode())
    if then.startswith(_FOOTER) and now != then:
        raise data_changed(f"the file {path} has been changed or replaced")
    return now
