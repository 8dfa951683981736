"""Cut text files into windows of bytes, and store them as ArrayRecord."""

import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from resilient_loader.cli.arguments import UsageError

WINDOW = 129
BATCH_SIZE = 16
# More than a default run reads, and it bounds the time that a huge file takes.
_MOST_RECORDS = 200_000


def standard_library() -> list[Path]:
    folder = Path(sysconfig.get_path("stdlib"))
    files = [path for path in sorted(folder.glob("*.py")) if path.stat().st_size]
    if not files:
        raise UsageError(f"{folder} holds no Python source; name some text files")
    return files


def write_records(files: Sequence[Path], destination: Path) -> int:
    """Write the text as an ArrayRecord file, and return the number of records."""
    from array_record.python.array_record_module import ArrayRecordWriter

    count = 0
    writer = ArrayRecordWriter(str(destination), "group_size:1,uncompressed")
    try:
        for window in _windows(files):
            writer.write(window)
            count += 1
    finally:
        writer.close()
    if count < BATCH_SIZE:
        raise UsageError(
            f"the text is too short: one batch needs {BATCH_SIZE * WINDOW:,} bytes; "
            "name longer files, or more of them"
        )
    return count


def _windows(files: Sequence[Path]) -> Iterator[bytes]:
    text = bytearray()
    for path in files:
        try:
            with path.open("rb") as file:
                content = file.read(max(_MOST_RECORDS * WINDOW - len(text), 1))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        if not content:
            raise UsageError(f"{path} is empty; name files that hold text")
        text += content
    for start in range(0, len(text) - WINDOW + 1, WINDOW):
        yield bytes(text[start : start + WINDOW])
