"""The quick reader for a stream with bookmarks that is read without threads."""

from typing import Any

from resilient_loader.core.reading import ReaderOptions
from resilient_loader.pipelines.fast.compiled import compile_dataset
from resilient_loader.pipelines.fast.reader import Reader
from resilient_loader.pipelines.streams import keyed


class AnchoredStage(keyed.Stage):
    reading: ReaderOptions

    def __iter__(self) -> keyed.Anchoring:
        return _AnchoredReader(
            self._parent,
            compile_dataset(self._parent),
            options=self._read_options,
            allow_nones=self._allow_nones,
            reading=self.reading,
        ).anchored(self)


class _AnchoredReader(keyed.Anchoring, Reader):
    """Leaves the reader's plain loop only where an anchor is due, so other records cost no more."""

    def _returned(self) -> int:
        return self.position

    def _skips(self, index: int) -> bool:
        if index >= self._due:
            self._drop_anchor(index)
        try:
            return super()._skips(index)
        except StopIteration:
            self._note_stop()
            raise

    def _read_with_care(self, index: int) -> Any:
        element = super()._read_with_care(index)
        self._plain_until = min(self._plain_until, self._due)
        if self._stopped:
            self._note_read_after_stop()
        return element

    def _failed(self, error: BaseException) -> None:
        super()._failed(error)
        self._plain_until = 0
        self._note_stop()
