"""`resilient-loader inspect`, on the sample states and on directories made of them."""

import json

import pytest
from fixtures import samples
from support.helpers import run, script_command

from resilient_loader import ResilientLoader
from resilient_loader.cli import main
from resilient_loader.state.checksum import seal
from resilient_loader.state.parsing import KEY


@pytest.fixture
def inspect(capsys):
    def report(path):
        assert main(["inspect", str(path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return report


@pytest.fixture
def refusal(capsys):
    def message(path):
        assert main(["inspect", str(path)]) == 2
        output = capsys.readouterr()
        assert not output.out
        return output.err

    return message


def write_hosts(directory, states):
    directory.mkdir(parents=True, exist_ok=True)
    for index, state in enumerate(states):
        (directory / f"process_{index}-of-{len(states)}.json").write_text(json.dumps(state))


def merged_hosts():
    return json.loads(samples.read("merged"))[KEY]["hosts"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("loader", {"layout": "loader", "lanes": [4]}),
        ("loader_flat_map", {"layout": "interleave", "lanes": [2]}),
        ("interleave", {"layout": "interleave", "lanes": [4]}),
        ("middle", {"layout": "interleave", "lanes": [4]}),
        ("bare", {}),
        ("counter", {"layout": "counter", "lanes": [3]}),
        ("elastic", {"layout": "elastic", "lanes": [2]}),
        ("streaming", {"layout": "loader", "fast_forward": True}),
        ("skipped", {"layout": "loader", "skipped_records": 1}),
        ("factory", {"data_shards": 2, "lanes": [1, 1]}),
        ("merged", {"hosts": 2, "lanes": [1, 1]}),
        ("plain_loader", {"layout": "loader", "lanes": [4]}),
        ("plain_interleave", {"layout": "interleave", "lanes": [4]}),
    ],
)
def test_each_kind_of_state_is_described(inspect, name, expected):
    path, plain = samples.DIRECTORY / f"{name}.json", name.startswith("plain_")
    assert inspect(path) == {
        "path": str(path),
        "steps": None,
        "format": "grain" if plain else "resilient_loader",
        "version": None if plain else 1,
        "layout": "bare",
        "step": None if plain else samples.STEP,
        "hosts": None,
        "data_shards": None,
        "lanes": [1],
        "fast_forward": None if plain else False,
        "bookmarks": False,
        "rereads": [],
        **dict.fromkeys(("sources", "delivered", "tokens", "epochs", "packing_efficiency")),
        "phases": [],
        "skipped_records": 0,
        "skipped_files": 0,
        "inexact": False,
        **expected,
    }


def test_a_state_just_adopted_from_plain_grain_may_need_a_fast_forward(inspect, tmp_path):
    with iter(ResilientLoader(samples.loader())) as batches:
        batches.set_state(samples.read("plain_loader"))
        write_hosts(tmp_path, [json.loads(batches.get_state())])
    assert inspect(tmp_path)["fast_forward"] is None


@pytest.mark.parametrize("given", [".", "7", "7/data"])
def test_the_iterator_is_found_in_a_checkpoint(inspect, tmp_path, monkeypatch, given):
    write_hosts(tmp_path / "7" / "data", merged_hosts())
    (tmp_path / "7" / "model").mkdir()
    monkeypatch.chdir(tmp_path)
    report = inspect(given)
    assert (report["path"], report["hosts"], report["step"]) == (str(tmp_path / "7/data"), 2, 7)


def test_one_host_s_file_gives_the_host_count(inspect, tmp_path):
    write_hosts(tmp_path, merged_hosts())
    report = inspect(tmp_path / "process_1-of-2.json")
    assert (report["hosts"], report["lanes"]) == (2, [1])


def test_what_cannot_be_described_is_an_error(refusal, tmp_path):
    assert "No such file" in refusal(tmp_path / "absent")
    assert "holds no state file" in refusal(tmp_path)
    path, sample = tmp_path / "state.json", samples.read("loader")
    for content, cause in [
        (sample[:200], "cut short"),
        (b'{"loss": 1.5}', "['loss']"),
        (sample.replace(b'"step": 7', b'"step": 8'), "changed after it was saved"),
        (sample.replace(b'"version": 1', b'"version": 5'), "format version 5"),
    ]:
        path.write_bytes(content)
        message = refusal(path)
        assert cause in message
        assert str(path) in message


def test_a_checkpoint_that_would_not_restore_is_an_error(refusal, tmp_path):
    hosts = merged_hosts()
    hosts[1][KEY]["step"] = 8
    write_hosts(tmp_path / "1", [hosts[0], seal(hosts[1])])
    assert "different steps: 7 in state 0, and 8 in state 1" in refusal(tmp_path)
    (tmp_path / "1" / "process_0-of-2.json").unlink()
    assert "is missing process_0-of-2.json" in refusal(tmp_path)
    for name in ("eval", "train"):
        write_hosts(tmp_path / "2" / name, merged_hosts())
    assert f"2 saved iterators; name one, such as {tmp_path / '2' / 'train'}" in refusal(tmp_path)


def test_of_a_folder_of_checkpoints_the_latest_is_described(inspect, tmp_path):
    for step in ("37", "137"):
        write_hosts(tmp_path / step / "data", merged_hosts())
    report = inspect(tmp_path)
    assert (report["steps"], report["path"]) == ([37, 137], str(tmp_path / "137" / "data"))


def test_the_command_prints_a_table_and_imports_neither_grain_nor_jax(tmp_path):
    write_hosts(tmp_path, [json.loads(samples.read("streaming"))])
    script = f"""
        import sys
        from resilient_loader.cli import main
        status = main(["inspect", {str(tmp_path)!r}])
        sys.exit(status or sorted({{"grain", "jax", "orbax"}} & set(sys.modules)) or 0)
    """
    assert run(script_command(script)).stdout.splitlines() == [
        f"path          {tmp_path}",
        "format        resilient_loader, version 1",
        "layout        loader",
        "step          7",
        "hosts         1",
        "lanes         1",
        "fast-forward  needed: workers make their batches again from the start, which grows "
        "with the step",
        "to avoid it   run `resilient-loader check` on the pipeline, which names the cause and its "
        "fix",
    ]
