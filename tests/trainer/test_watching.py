"""What `stats()`, the events and `inspect` say of a run."""

import functools
import json
import threading
import time

import grain
import numpy as np
import pytest
from support import keepers, tables
from support.helpers import take, wait_for
from support.stages import INLINE, ex

from resilient_loader import SourceEnded
from resilient_loader.cli import main

pytestmark = pytest.mark.keeps_sockets


def document(source, number):
    """Each token says which source and record it is of, and the last one is negative."""
    tokens = np.full(1 + number * 7 % 23, 3 * (number + 1) + source)
    tokens[-1] *= -1
    return {"tokens": tokens}


def documents(source, rows):
    return rows.filter(lambda n: n % 5).map(functools.partial(document, source))


def mixture(paths, packer, weights, window):
    files = tables.interleaved(grain.MapDataset.source(paths).repeat(), cycle_length=2)
    indexed = [documents(n, grain.MapDataset.range(90).shuffle(seed=n).repeat()) for n in (1, 2)]
    both = grain.MapDataset.mix(indexed, [2, 1]).to_iter_dataset(INLINE)
    mixed = grain.IterDataset.mix({"a": documents(0, files), "b": both}, weights)
    shuffled = ex.WindowShuffleIterDataset(mixed, window_size=window, seed=0)
    return packer(shuffled, length_struct={"tokens": 32}).batch(4)


@pytest.mark.parametrize(
    "packer",
    [
        ex.ConcatThenSplitIterDataset,
        functools.partial(ex.FirstFitPackIterDataset, num_packing_bins=5),
    ],
)
def test_the_totals_are_those_of_the_batches_across_restarts_and_changes(
    warm, tmp_path, capsys, packer
):
    paths, state, seen = tables.write(tmp_path, [40] * 4), None, []
    for weights, window in (
        ({"a": 1, "b": 1}, 30),
        ({"a": 1, "b": 1}, 30),
        ({"a": 1, "b": 3}, 2000),
    ):
        with warm(
            mixture(paths, packer, weights, window), workers=2, allow_changed_pipeline=True
        ) as iterator:
            if state:
                iterator.set_state(state)
            seen += [batch["tokens"] for batch in take(iterator, 33)]
            state, stats = json.dumps(iterator.get_state()), iterator.stats()
        tokens = np.ravel(seen)[np.ravel(seen) != 0]
        assert [one.tokens for one in stats.sources] == np.bincount(abs(tokens) % 3).tolist()
        assert [one.delivered for one in stats.sources] == np.bincount(
            -tokens[tokens < 0] % 3
        ).tolist()
        assert stats.packing_efficiency == len(tokens) / np.size(seen)
    files, code, _ = stats.sources
    assert code.epochs == pytest.approx(code.records / 90, rel=0.05)
    assert -0.5 <= files.records / 160 - files.epochs <= 2
    flat = stats.as_dict()
    assert flat["source_a/tokens"] == files.tokens and flat["packing_efficiency"] > 0.5
    assert sum(share for name, share in flat.items() if name.startswith("stage_")) == pytest.approx(
        1
    )
    (saved := tmp_path / "state.json").write_text(state)
    assert main(["inspect", str(saved), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    for what in ("delivered", "tokens", "epochs"):
        assert report[what] == {one.name: getattr(one, what) for one in stats.sources}
    assert main(["inspect", str(saved)]) == 0
    assert f"{files.delivered:,} delivered, {files.tokens:,} tokens" in capsys.readouterr().out


def test_epochs_count_this_hosts_share_and_a_skip_counts_what_it_passes(warm):
    rows = grain.MapDataset.range(1000).shuffle(seed=0)[1::4].repeat().batch(10)
    with warm(rows, workers=2) as iterator:
        iterator.skip(1000)
        state, (source,) = iterator.get_state(), (stats := iterator.stats()).sources
    assert (source.delivered, source.tokens, source.epochs) == (10_000, None, 40)
    assert stats.packing_efficiency is None and "packing_efficiency" not in stats.as_dict()
    with warm(rows, workers=3) as iterator:
        iterator.set_state(state)
        take(iterator, 25)
        (source,) = iterator.stats().sources
    assert (source.delivered, source.epochs) == (10_250, pytest.approx(41))


def test_files_count_as_they_are_read_and_a_repeat_counts_its_epochs(warm, tmp_path):
    files = tables.interleaved(grain.MapDataset.source(tables.write(tmp_path, [10] * 4)))
    with warm(ex.RepeatIterDataset(files).batch(5)) as iterator:
        epochs = [
            iterator.stats().sources[0].epochs for _ in zip(range(11), iterator, strict=False)
        ]
    assert epochs == [n / 8 for n in range(1, 12)]


def test_what_a_stage_with_no_node_hides_is_none(warm):
    rows = grain.MapDataset.range(9).to_iter_dataset(INLINE)
    with warm(ex.RebatchIterDataset(rows.batch(3), 2)) as iterator:
        take(iterator, 2)
        assert [(one.records, one.delivered) for one in iterator.stats().sources] == [(6, None)]


def test_a_source_that_runs_out_is_named_once(warm, caplog):
    endless, short = (grain.MapDataset.range(n).to_iter_dataset(INLINE) for n in (10**9, 41))
    inner = grain.IterDataset.mix(
        {"books": short, "code": endless.map(abs)}, {"books": 1, "code": 1}
    )
    began = time.time()
    with warm(grain.IterDataset.mix([inner, endless.map(int)]).batch(4), workers=2) as iterator:
        steps = len(list(iterator))
    (event,) = warm.seen(SourceEnded)
    assert event.source == "0/books" and steps - 3 <= event.step <= steps
    assert began <= event.time <= time.time()
    assert [one.getMessage() for one in caplog.records if "run out" in one.getMessage()] == [
        event.message
    ]


def test_a_wait_in_progress_counts(warm, tmp_path):
    def held_up(number):
        while number and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return number

    with warm(grain.MapDataset.range(2).to_iter_dataset(INLINE).map(held_up)) as iterator:
        next(iterator)
        before = iterator.stats().wait_seconds
        (trainer := threading.Thread(target=next, args=(iterator,))).start()
        wait_for(lambda: iterator.stats().wait_seconds > before + 0.2)
        during = iterator.stats().wait_seconds
        (tmp_path / "go").touch()
        trainer.join()
        assert during <= iterator.stats().wait_seconds == iterator.stats().wait_seconds


@pytest.mark.parametrize(("files", "workers"), [(3, 1), (5, 2), (1, 2)])
def test_files_that_have_been_read_to_the_end_are_one_epoch(warm, tmp_path, files, workers):
    paths = grain.MapDataset.source(tables.write(tmp_path, [10] * files))
    with warm(tables.interleaved(paths, cycle_length=2), workers=workers) as iterator:
        assert len(list(iterator)) == 10 * files
        assert iterator.stats().sources[0].epochs == pytest.approx(1, abs=0.051)  # within a row


class Halves(ex.FlatMapTransform):
    def flat_map(self, row):
        return [{"tokens": half} for half in np.split(row["tokens"], 2)]


def concat(rows, length):
    rows = rows.map(lambda row: {"tokens": np.ravel(row["tokens"])})
    return ex.ConcatThenSplitIterDataset(rows, length_struct={"tokens": length})


JOINS = {
    "rows cut up": lambda d: ex.FlatMapIterDataset(concat(d, 6), Halves()).batch(8),
    "batches packed": lambda d: concat(d.batch(2), 6),
    "pieces of batches packed": lambda d: concat(ex.FlatMapIterDataset(d.batch(2), Halves()), 6),
    "packed twice": lambda d: concat(concat(d, 6), 10).batch(2),
}


@pytest.mark.parametrize("name", JOINS)
def test_records_and_tokens_count_once_however_they_are_joined_and_cut(warm, name):
    rows = grain.MapDataset.range(30).map(lambda n: {"tokens": np.full(4, n + 1)})
    with warm(JOINS[name](rows.to_iter_dataset(INLINE))) as iterator:
        assert sum(np.count_nonzero(batch["tokens"]) for batch in iterator) == 120
        (source,) = (stats := iterator.stats()).sources
    assert (source.delivered, source.tokens, stats.packing_efficiency) == (30, 120, 1)


def test_a_slice_above_a_repeat_does_not_shorten_an_epoch(warm):
    with warm(grain.MapDataset.range(10).repeat(10)[:50]) as iterator:
        list(iterator)
        assert iterator.stats().sources[0].epochs == 5


def test_branches_that_share_a_dataset_are_counted_apart(warm):
    numbers = grain.MapDataset.range(1000)
    shared = numbers.to_iter_dataset(INLINE)
    sources = {
        "odd": shared.filter(lambda n: n % 2),
        "all": shared,
        "head": numbers[:20].to_iter_dataset(INLINE),
        "tail": numbers[900:].to_iter_dataset(INLINE),
    }
    with warm(grain.IterDataset.mix(sources, dict.fromkeys(sources, 1)).batch(4)) as iterator:
        take(iterator, 10)
        found = [
            (one.name, one.records, one.delivered, one.epochs) for one in iterator.stats().sources
        ]
        list(iterator)
    assert found == [
        ("all", 10, 10, 0.01),
        ("head", 10, 10, 0.5),
        ("odd", 20, 10, 0.02),
        ("tail", 10, 10, 0.1),
    ]
    assert [event.source for event in warm.seen(SourceEnded)] == ["head"]


@pytest.mark.parametrize(("files", "workers"), [(6, 1), (12, 2), (7, 2)])
def test_a_users_files_are_judged_by_those_that_have_ended(warm, tmp_path, files, workers):
    paths = grain.MapDataset.source(tables.write(tmp_path, [20] * files, "lines"))
    rows = ex.InterleaveIterDataset(paths.map(tables.READERS["lines"]), cycle_length=2)
    with warm(rows, workers=workers) as iterator:
        epochs = [iterator.stats().sources[0].epochs for _ in iterator]
    unknown = 2 * 20 * workers
    assert epochs[:unknown] == [None] * unknown
    expected = [read / len(epochs) for read in range(1, len(epochs) + 1)]
    assert epochs[unknown + workers :] == pytest.approx(expected[unknown + workers :], abs=0.02)


def test_epochs_are_not_known_until_they_are_in_every_lane(warm, tmp_path):
    paths = grain.MapDataset.source(tables.write(tmp_path, [20] * 3, "lines"))
    rows = ex.InterleaveIterDataset(paths.map(tables.READERS["lines"]), cycle_length=1)
    with warm(ex.RepeatIterDataset(rows, 2), workers=2) as iterator:
        epochs = [iterator.stats().sources[0].epochs for _ in iterator]
    assert epochs[:41] == [None] * 41
    assert epochs[41] == pytest.approx(0.775, abs=0.03)  # the lanes have one file and two
    assert epochs[-1] == pytest.approx(2, abs=0.05)


@pytest.mark.hugging_face
def test_a_later_pass_over_a_stream_is_judged_by_the_first(warm):
    rows = ex.RepeatIterDataset(ex.HFIterDataset(keepers.hugging_face(0, 100)), 2)
    with warm(rows.batch(25)) as iterator:
        epochs = [iterator.stats().sources[0].epochs for _ in iterator]
    assert epochs == pytest.approx([None] * 4 + [1.25, 1.5, 1.75, 2], abs=0.02)
