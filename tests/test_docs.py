"""The manual's snippets run, its links lead somewhere, and it names the whole public surface."""

import dataclasses
import inspect
import io
import re
import runpy

import numpy as np
import pytest
from support.bucket import serving
from support.helpers import TESTS

import resilient_loader

PAGES = [*TESTS.parent.glob("*.md"), *sorted(TESTS.parent.glob("docs/**/*.md"))]


def snippets(page):
    pattern = r"(?<!<!-- not run -->\n)^```python\n(.*?)^```$"
    return re.findall(pattern, page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def bucket(monkeypatch):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": ["a page"] * 9}), file := io.BytesIO())
    with serving(file.getvalue()) as address:
        monkeypatch.setenv("S3_ENDPOINT", f"http://{address}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture
def sample_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(TESTS.parent / "examples/sample_files.py"), run_name="__main__")


@pytest.mark.sample("getting-started.md")
@pytest.mark.keeps_sockets
@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_the_snippets_of_a_page_run_in_order(page, tmp_path, sample_files, bucket):
    names = {"__name__": "__main__"}
    try:
        for number, snippet in enumerate(snippets(page)):
            (path := tmp_path / f"snippet-{number}.py").write_text(snippet)  # grain reads it
            exec(compile(snippet, str(path), "exec"), names)
    finally:
        for value in names.values():
            if isinstance(value, resilient_loader.ResilientIterator):
                value.close()
        names.clear()


def test_the_readmes_mixture_runs_on_the_files_of_the_manual(tmp_path, sample_files):
    def train(batch):
        raise SystemExit(batch["tokens"].shape)

    names = {
        "parquet_paths": sorted(map(str, tmp_path.glob("*.parquet"))),
        "array_record_paths": sorted(map(str, tmp_path.glob("*.array_record"))),
        "tokens_of_row": lambda row: {"tokens": np.asarray(row["tokens"], np.int32)},
        "tokens_of_bytes": lambda data: {"tokens": np.frombuffer(data, np.int32)},
        "train": train,
    }
    snippet = (TESTS.parent / "README.md").read_text().split("```")[1].removeprefix("python")
    with pytest.raises(SystemExit, match=r"\(8, 2048\)"):
        exec(snippet, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_and_option_is_in_the_reference():
    text = (TESTS.parent / "docs/reference/api.md").read_text()
    names = [
        *resilient_loader.__all__,
        *inspect.signature(resilient_loader.ResilientLoader).parameters,
    ]
    names += [name for name in vars(resilient_loader.ResilientIterator) if name[0] != "_"]
    for name in ("Recovery", "Stats", "WorkerStats", "SourceStats", "Event"):
        record = getattr(resilient_loader, name)
        names += [field.name for field in dataclasses.fields(record)]
    assert [name for name in names if f"`{name}" not in text] == []
