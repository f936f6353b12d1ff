"""Collects what the next window must tell the core about one pool."""

from bellpull_schemas.window import Copy, Pool, TableEdit, Window


class PoolChanges:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._edited: dict[int, tuple[list[int], int]] = {}  # table and first index, by sequence
        self._copies: list[Copy] = []

    def edit(self, sequence: int, table: list[int], first: int) -> None:
        """The table has changed from index `first` on. It is read when the window is sealed."""
        if earlier := self._edited.get(sequence):
            first = min(first, earlier[1])
        self._edited[sequence] = (table, first)

    def forget(self, sequence: int) -> None:
        self._edited.pop(sequence, None)

    def copy(self, source: int, target: int) -> None:
        self._copies.append(Copy(self._pool, source, target))

    def move_into(self, window: Window) -> None:
        for sequence, (table, first) in self._edited.items():
            window.edits.append(TableEdit(sequence, self._pool, first, table[first:]))
        window.copies += self._copies
        self._edited, self._copies = {}, []
