"""`resilient-loader run` and `install()`, on programs that know nothing of this library."""

import re
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
from support.helpers import script_env

from resilient_loader import ConfigError, Recovery, install
from resilient_loader.adoption import options
from resilient_loader.cli import main

RUN = ("-m", "resilient_loader", "run")

PROGRAM = """
    import json, os, pathlib, sys
    import grain
    from absl import flags

    def double(key):
        if key == 21 and os.path.exists("trap"):
            os.remove("trap")
            os.kill(os.getpid(), 9)
        return 2 * key

    class Double(grain.transforms.Map):
        map = staticmethod(double)

    def pipelines():
        rows = grain.MapDataset.range(96).map(double).to_iter_dataset().batch(2)
        yield rows.mp_prefetch(grain.MultiprocessingOptions(2)).map(sum)
        yield grain.DataLoader(
            data_source=list(range(96)),
            sampler=grain.samplers.SequentialSampler(96),
            operations=[Double(), grain.transforms.Batch(2)],
            shard_options=grain.sharding.NoSharding(),
            worker_count=2,
        )
        yield grain.MapDataset.range(96).batch(2)

    if __name__ == "__main__":
        flags.FLAGS.mark_as_parsed()
        for number, pipeline in enumerate(pipelines()):
            if "--kill" in sys.argv and number < 2:
                pathlib.Path("trap").touch()
            batches, saved = iter(pipeline), pathlib.Path(f"state-{number}")
            is_bytes = isinstance(batches, grain.DataLoaderIterator)
            if saved.exists():
                batches.set_state(saved.read_bytes() if is_bytes else json.loads(saved.read_text()))
            for _ in range(1):
                print([next(batches).tolist() for _ in range(16)])
            state = batches.get_state()
            saved.write_bytes(state if is_bytes else json.dumps(state).encode())
        sys.exit(7)
"""


def python(folder, *arguments, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=script_env(), capture_output=True, text=True, timeout=240
    )


def test_a_program_survives_kills_and_its_checkpoints_go_back_to_plain_grain(tmp_path):
    first = python(tmp_path, *RUN, "train.py", "--kill", train=PROGRAM)
    assert first.returncode == 7, first.stderr
    assert first.stderr.count("died of SIGKILL") == 2
    assert re.findall("resilient_loader protect.*", first.stderr) == [
        "resilient_loader protects an mp_prefetch of RangeMapDataset, on 2 worker(s).",
        "resilient_loader protects a DataLoader of list, on 2 worker(s).",
    ]
    second = python(tmp_path, "train.py")
    whole = PROGRAM.replace("range(1):", "range(2):")
    (reference := tmp_path / "reference").mkdir()
    expected = python(reference, "train.py", train=whole).stdout.splitlines()
    assert len(expected) == 6
    assert (first.stdout.splitlines(), second.stdout.splitlines()) == (
        expected[::2],
        expected[1::2],
    )


@pytest.mark.slow
def test_install_goes_on_from_plain_grains_checkpoints(tmp_path):
    (plain := tmp_path / "plain").mkdir()
    assert python(plain, "train.py", train=PROGRAM).returncode == 7
    ours = shutil.copytree(plain, tmp_path / "ours")
    line = "import grain, resilient_loader; resilient_loader.install(on_event=id)"
    done = python(ours, "train.py", train=PROGRAM.replace("import grain", line))
    assert done.stdout == python(plain, "train.py").stdout != ""
    assert re.findall(r"protect\w+", done.stderr) == ["protects"] * 2


SHOWS_ITSELF = """
    import atexit, os, sys
    import beside
    atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
    print(__name__, sys.argv[1:], os.path.basename(sys.argv[0]), "jax" in sys.modules)
"""


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("-m shows -h --loader.max_attempts=2 -- x", "-m shows -h -- x"),
        ("--loader.max_attempts=2 shows.py a", "shows.py a"),
        ("--loader.replay=auto -- shows.py --loader.size=2", "shows.py --loader.size=2"),
    ],
)
def test_a_program_starts_as_under_python_and_no_pipeline_is_a_warning(tmp_path, ours, theirs):
    done = python(tmp_path, *RUN, *ours.split(), shows=SHOWS_ITSELF, beside="")
    assert done.stdout == python(tmp_path, *theirs.split()).stdout != ""
    assert done.returncode == 0 and "protected nothing" in done.stderr


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("raise SystemExit('no')", 1),
        ("import resilient_loader; raise resilient_loader.ConfigError", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_the_exit_status_is_the_programs(tmp_path, text, status):
    assert python(tmp_path, *RUN, "fails.py", fails=text).returncode == status


def test_a_pipeline_that_cannot_be_taken_stops_the_program(tmp_path):
    program = """
        import os
        os.environ["JAX_ENABLE_X64"] = "1"
        import grain, jax
        assert jax.config.jax_enable_x64
        options = grain.MultiprocessingOptions(2)
        list(grain.MapDataset.range(4).to_iter_dataset().mp_prefetch(options).mp_prefetch(options))
    """
    done = python(tmp_path, *RUN, "nested.py", nested=program)
    assert done.returncode == 1 and "only one can be supervised" in done.stderr


@pytest.mark.slow
def test_an_elastic_iterator_and_a_loader_of_the_programs_own_work(tmp_path):
    program = """
        import grain
        from resilient_loader import ResilientLoader

        rows, options = grain.MapDataset.range(8), grain.MultiprocessingOptions(2)
        print(*ResilientLoader(rows.to_iter_dataset().mp_prefetch(options)))
        shard = grain.sharding.NoSharding()
        print(*grain.experimental.ElasticIterator(rows, 2, shard, multiprocessing_options=options))
    """
    done = python(tmp_path, *RUN, "both.py", both=program)
    assert done.stdout.splitlines() == ["0 1 2 3 4 5 6 7", "[0 1] [2 3] [4 5] [6 7]"], done.stderr
    assert done.stderr.count("protects") == 1


def test_our_options_are_parted_from_the_programs():
    ours = ["--loader.max_attempts=7", "--loader.fast_path=False", '--loader.preload=["a"]']
    theirs = ["base.yml", "fast_path=true", "--verbosity=1"]
    found, rest = options.from_command_line([theirs[0], *ours, *theirs[1:]], {})
    assert found == {"recovery": Recovery(max_attempts=7), "fast_path": False, "preload": ["a"]}
    assert rest == theirs


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--loader.workers=2", "wrap the pipeline in ResilientLoader"),
        ("--loader.stall=2", "stall_timeout"),
        ("--loader.max_attempts", "needs a value"),
        ("--loader.max_attempts=many", "must be an integer"),
        ("--loader.on_event=print", "give it to install"),
        ("-m this --loader.preload=numpy", "list of module names"),
        ("", "expected a script"),
        ("-m", "expected a script"),
        ("no_such.py", "there is no file no_such.py"),
    ],
)
def test_bad_input_is_refused_before_the_program_runs(arguments, advice, capsys):
    assert main(["run", *arguments.split()]) == 2
    assert advice in capsys.readouterr().err


def test_install_refuses_what_would_change_the_batches():
    with pytest.raises(ConfigError, match="sharding does not apply"):
        install(sharding=None)


def test_a_field_of_recovery_is_an_option_by_itself():
    given = {"recovery": Recovery(max_attempts=2), "stall_timeout": 9, "fast_path": False}
    expected = {"recovery": Recovery(max_attempts=2, stall_timeout=9), "fast_path": False}
    assert options.for_the_loader(given, {}) == expected
    with pytest.raises(ConfigError, match="stall_timeout must"):
        install(stall_timeout=-1)


@pytest.mark.slow
def test_a_program_gets_map_workers_with_no_edit(tmp_path):
    program = """
        import os, time
        import grain

        def tokenize(number):
            time.sleep(0.002)
            return number, os.getpid()

        if __name__ == "__main__":
            rows = grain.MapDataset.range(10**6).map(tokenize).to_iter_dataset()
            processes = set()
            for step, (number, pid) in enumerate(rows.mp_prefetch(grain.MultiprocessingOptions(1))):
                assert number == step
                if len(processes := processes | {pid}) == 3:
                    break
    """
    result = python(tmp_path, *RUN, "train.py", "--loader.map_workers=2", train=program)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_plain_state_goes_through_orbaxs_standard_checkpointer(tmp_path):
    program = """
        import os
        import grain, orbax.checkpoint as ocp, resilient_loader

        if __name__ == "__main__":
            rows = grain.MapDataset.range(96).to_iter_dataset().batch(2)
            pipeline = rows.mp_prefetch(grain.MultiprocessingOptions(2))
            iterator, path = iter(pipeline), os.path.abspath("saved")
            [next(iterator) for _ in range(5)]
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(path, resilient_loader.plain_state(iterator.get_state()))
                checkpointer.wait_until_finished()
                (again := iter(pipeline)).set_state(checkpointer.restore(path))
            assert [b.tolist() for b in again] == [b.tolist() for b in iterator] != []
    """
    result = python(tmp_path, *RUN, "train.py", train=program)
    assert result.returncode == 0, result.stderr
