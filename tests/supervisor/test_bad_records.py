"""Records that always fail are dropped as a `Filter` would drop them, and only those."""

import io
import signal

import grain
import numpy as np
import pytest
from support.helpers import (
    assert_same,
    loader_warnings,
    plain_stream,
    strike,
    take,
    wait_for,
    worker_pid,
)
from support.parts import (
    Apply,
    FailsAt,
    Jitter,
    Keep,
    Rows,
    Streaming,
    data_loader,
    prefetched,
)
from support.shapes import jitter, rows
from support.trapped import Outage

from resilient_loader import (
    ConfigError,
    Fault,
    Recovery,
    ResilientLoader,
    Skipped,
    WorkerFailedError,
)

BAD = {5: "value_error", 6: "os_error", 31: "segfault", 52: "kill", 119: "os_exit"}


def is_good(row):
    return int(row[0]) not in BAD


def loader_with(first):
    return data_loader(Rows(120), first, Jitter(), read=None, workers=0, num_epochs=2)


def dataset_with(stage):
    """The stage runs on reader threads, far ahead of the batch that is being made."""
    dataset = stage(rows(120).shuffle(seed=3)).to_iter_dataset(grain.ReadOptions(4, 40))
    return prefetched(dataset.random_map(jitter, seed=1).batch(4))


@pytest.mark.sample(0, 1)
@pytest.mark.parametrize(
    "faulty, filtered, options",
    [
        (lambda: loader_with(FailsAt(BAD)), lambda: loader_with(Keep(is_good)), {}),
        (
            lambda: dataset_with(lambda ds: ds.map(FailsAt(BAD))),
            lambda: dataset_with(lambda ds: ds.filter(is_good)),
            {"fast_path": False},
        ),
        (
            lambda: rows(120).map(FailsAt(BAD)),
            lambda: rows(120).filter(is_good),
            {"workers": 2},
        ),
    ],
)
def test_bad_records_are_dropped_and_stay_dropped(faulty, filtered, options, caplog):
    expected, _ = plain_stream(filtered())
    events, recovery = [], Recovery(max_skipped_records=len(BAD), retry_for=0.3)
    loader = ResilientLoader(faulty(), recovery=recovery, on_event=events.append, **options)
    with iter(loader) as iterator:
        batches, states, counts = [], [], []
        for batch in iterator:
            batches.append(batch)
            states.append(iterator.get_state())
            counts.append(iterator.stats().skipped_records)
        assert_same(batches, expected)
        assert iterator.stats().skipped_records == len(BAD) > counts[0]
        causes = {int(e.key): e.cause for e in events if isinstance(e, Skipped)}
        assert set(causes) == set(BAD)
        assert "ValueError: bad record" in causes[5]
        assert "SIGSEGV" in causes[31]
        assert any("skipped record 52" in line for line in loader_warnings(caplog))

        step = counts.index(2)
        iterator.set_state(states[step])
        assert iterator.stats().skipped_records == 2
        assert_same(take(iterator, 2), expected[step + 1 : step + 3])
        assert iterator.stats().inexact_recoveries == 0


def test_a_record_that_hangs_is_dropped_and_one_too_many_is_an_error():
    faults = {9: "hang", 30: "value_error", 61: "kill"}
    expected, _ = plain_stream(
        data_loader(Rows(80), Keep(lambda row: row[0] not in faults), workers=0)
    )
    recovery = Recovery(max_skipped_records=2, max_attempts=2, stall_timeout=1)
    pipeline = data_loader(Rows(80), FailsAt(faults), workers=0)
    with iter(ResilientLoader(pipeline, recovery=recovery)) as iterator:
        assert_same(take(iterator, 14), expected[:14])
        with pytest.raises(WorkerFailedError, match=r"is 2: record 9 stalled.*30 raised.*61 died"):
            next(iterator)
        assert iterator.stats().skipped_records == 2


def decode(data):
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(data)))


def test_a_corrupt_image_is_dropped_without_waiting_out_retry_for():
    from PIL import Image

    def encoded(shade):
        Image.new("L", (4, 4), shade).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    images = [encoded(shade) for shade in range(40)]
    images[22] = images[22][:20]
    recovery = Recovery(max_skipped_records=1, retry_for=10**6)
    pipeline = data_loader(images, Apply(decode), workers=1)
    with iter(ResilientLoader(pipeline, recovery=recovery)) as iterator:
        shades = [int(image[0, 0]) for batch in iterator for image in batch]
    assert shades == [shade for shade in range(40) if shade != 22]


def test_an_outage_uses_up_no_skips(tmp_path):
    outage, events = Outage(tmp_path / "down", first=40), []
    expected, _ = plain_stream(data_loader(Rows(200), workers=0))
    outage.path.touch()
    recovery = Recovery(max_skipped_records=50)
    pipeline = data_loader(Rows(200), outage, workers=1)
    with iter(ResilientLoader(pipeline, recovery=recovery, on_event=events.append)) as iterator:
        batches = take(iterator, 10)
        wait_for(lambda: any(isinstance(e, Fault) and e.attempt > 5 for e in events))
        outage.path.unlink()
        batches += take(iterator, 10)
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        assert_same(batches + take(iterator), expected)
        assert iterator.stats().skipped_records == 0


def test_no_record_is_blamed_for_a_batch_that_cannot_be_stacked():
    misshapen = Apply(lambda row: row[:3] if row[0] == 4 else row)
    pipeline = data_loader(Rows(30), misshapen, Keep(lambda row: row[0] % 2 == 0), workers=0)
    with iter(ResilientLoader(pipeline, recovery=Recovery(max_skipped_records=100))) as iterator:
        with pytest.raises(ValueError, match="same structure"):
            next(iterator)
        assert iterator.stats().restarts == 1


def test_skipping_is_refused_where_no_record_can_be_singled_out():
    recovery = Recovery(max_skipped_records=1)
    with pytest.raises(ConfigError, match="singled out"):
        ResilientLoader(rows().batch(4), recovery=recovery)
    with pytest.raises(ConfigError, match="read on 2 threads"):
        racing = data_loader(Streaming(), read=grain.ReadOptions(2, 2))
        next(iter(ResilientLoader(racing, recovery=recovery)))


def test_a_record_of_a_zip_is_dropped_and_a_batch_of_a_subclass_is_not(warm):
    recovery, numbers = Recovery(max_skipped_records=1), grain.MapDataset.range(-3, 4)
    pairs = grain.experimental.ZipMapDataset([numbers, numbers]).map(lambda pair: 6 // pair[0])
    assert take(warm(pairs.to_iter_dataset(), recovery=recovery)) == [-2, -3, -6, 6, 3, 2]
    own_batch = type("OwnBatch", (type(numbers.batch(2)),), {})
    with pytest.raises(ConfigError, match="several records"):
        ResilientLoader(own_batch(numbers, 2), recovery=recovery)
