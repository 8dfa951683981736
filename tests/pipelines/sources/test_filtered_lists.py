"""An interleave over a filtered list of files reads, and resumes, as one over those that pass."""

import json

import grain
import pytest
from support import tables
from support.helpers import take

from resilient_loader import ConfigError


@pytest.mark.parametrize("epochs", [2, None])
def test_it_resumes_at_the_same_row_and_reads_the_last_files_to_their_ends(warm, tmp_path, epochs):
    paths = tables.write(tmp_path, [30, 9, 30, 4, 4, 4, 4, 11, 20])
    left_out = {paths[1], paths[4], paths[8]}
    filtered = grain.MapDataset.source(paths).filter(lambda path: path not in left_out)
    listed = grain.MapDataset.source([path for path in paths if path not in left_out])
    ours, theirs = (
        tables.interleaved(files.repeat(epochs), cycle_length=3).batch(9)
        for files in (filtered, listed)
    )
    batches, seen = warm(ours), []
    for _ in range(7):
        seen += take(batches, 3)
        batches.set_state(json.dumps(batches.get_state()))
    assert tables.flat(seen) == tables.flat(take(iter(theirs), 21))
    assert batches.stats().inexact_recoveries == 0


def test_a_map_that_drops_a_file_is_refused(warm, tmp_path):
    paths = tables.write(tmp_path, [3, 3])
    files = grain.MapDataset.source(paths).map(lambda path: path if path == paths[0] else None)
    with pytest.raises(ConfigError, match="drop it with a filter"):
        list(warm(tables.interleaved(files)))
