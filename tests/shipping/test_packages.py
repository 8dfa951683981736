"""Each well-known package is safe to fork. Every test environment tries those that it has."""

import importlib.util

import pytest
from support.helpers import run_script

from resilient_loader.shipping.packages import SAFE_TO_FORK

USES = {
    "pyarrow.parquet": "table = pyarrow.table({'a': [1, 2]}); pyarrow.parquet.write_table(table, "
    "file := io.BytesIO()); return pyarrow.parquet.read_table(file).num_rows",
    "pandas": "return len(pandas.Series([1, 2]))",
    "datasets": "return len(datasets.Dataset.from_dict({'a': [1, 2]}).map(dict))",
    "PIL.Image": "return PIL.Image.new('RGB', (9, 9)).resize((2, 2)).width",
    "torch": "return int((torch.ones(300, 300) @ torch.ones(300, 300))[0, 0] / 150)",
    "sentencepiece": "sentencepiece.SentencePieceProcessor(); return 2",
    "tokenizers": "words = tokenizers.models.WordLevel({'a': 0}, 'a'); "
    "return len(tokenizers.Tokenizer(words).encode_batch(['a', 'a']))",
    "transformers": "return len(transformers.BatchEncoding({'a': [1], 'b': [2]}))",
    "optax": "return int(optax.constant_schedule(2)(0))",
    "flax": "return len(flax.core.freeze({'a': 1, 'b': 2}))",
    "orbax.checkpoint": "orbax.checkpoint.CheckpointManagerOptions(); return 2",
}
SCRIPT = """
    import io, random, sys
    sys.was_inherited = "{name}" in sys.modules
    import grain, numpy
    import {name}
    from resilient_loader import ResilientLoader

    def use():
        {use}

    def transform(_):
        draws = [random.random(), numpy.random.random()]
        draws += [float(sys.modules["torch"].rand(1))] if "torch" in sys.modules else []
        return use(), sys.was_inherited, draws

    if __name__ == "__main__":
        rows = grain.MapDataset.range(2).to_iter_dataset().map(transform)
        one, other = ResilientLoader(rows.mp_prefetch(grain.MultiprocessingOptions(2)))
        print(one[0], other[0], one[1], not set(one[2]) & set(other[2]))
"""


def test_every_package_has_a_use():
    assert tuple(USES) == SAFE_TO_FORK


@pytest.mark.forks
@pytest.mark.sample("pyarrow.parquet")
@pytest.mark.parametrize("name", SAFE_TO_FORK)
def test_a_well_known_package_works_in_forks_of_the_template(tmp_path, name):
    if not importlib.util.find_spec(name.partition(".")[0]):
        pytest.skip("another environment has it")
    done = run_script(tmp_path, SCRIPT.format(name=name, use=USES[name]))
    assert done.stdout.split() == ["2", "2", "True", "True"]
    assert "imports it by itself" not in done.stderr
