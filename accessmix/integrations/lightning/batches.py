"""Lightning's batches, as the terms read them: by name, and a whole step ahead."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from accessmix.errors import AccessError
from accessmix.training.terms.term import Batch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class _Lookahead(Iterator[Any]):
    """Peeks at the micro-batches that Lightning fetches singly, to count them before the first."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source: Iterator[Any] = source
        self._ahead: collections.deque[Any] = collections.deque()

    def peek(self, count: int) -> list[Any]:
        try:
            while len(self._ahead) < count:
                self._ahead.append(next(self._source))
        except StopIteration:
            self._source = iter(())
        return list(self._ahead)[:count]

    def __next__(self) -> Any:
        return self._ahead.popleft() if self._ahead else next(self._source)


def next_batches(trainer: Trainer, count: int) -> list[Any]:
    # Lightning has no public name for what fetches its batches.
    fetcher: Any = trainer.fit_loop._data_fetcher
    if not hasattr(fetcher, "batches"):
        raise AccessError(
            "The terms need the batch, but this training_step takes a dataloader_iter. Use "
            "am.attach in it."
        )
    if count and not isinstance(fetcher.iterator, _Lookahead):
        fetcher.iterator = _Lookahead(fetcher.iterator)
    fetched = fetcher.batches[:count]
    if len(fetched) < count:
        fetched += fetcher.iterator.peek(count - len(fetched))
    return [batch for batch, *_ in fetched if batch is not None]


class _TupleBatch(Mapping[str, Any]):
    """A batch that is no dict, by the names of its items. It shows what the step writes into it."""

    def __init__(self, batch: Any, keys: Sequence[str] | None) -> None:
        self._items = batch if isinstance(batch, (tuple, list)) else [batch]
        self._places = {
            keys[i] if keys else str(i): i
            for i in range(min(len(keys or self._items), len(self._items)))
        }

    def __getitem__(self, key: str) -> Any:
        return self._items[self._places[key]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def named(batch: Any, keys: Sequence[str] | None) -> Batch:
    """The batch for the terms, which sees what a step writes, and keeps what it takes out."""
    by_name: Any = batch if isinstance(batch, Mapping) else _TupleBatch(batch, keys)
    return collections.ChainMap(by_name, dict(by_name))
