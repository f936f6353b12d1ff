"""Collects the table edits and the copies that the next window must carry to the core."""

from bellpull_schemas.window import Copy, Pool, TableEdit, Window


class PoolChanges:
    def __init__(self) -> None:
        self.copies: list[Copy] = []
        # The table and its first changed index, by sequence id and pool.
        self._edited: dict[tuple[int, Pool], tuple[list[int], int]] = {}

    def edit(self, sequence: int, pool: Pool, table: list[int], first: int) -> None:
        """The table has changed from index `first` on. It is read when the window is sealed."""
        if earlier := self._edited.get((sequence, pool)):
            first = min(first, earlier[1])
        self._edited[sequence, pool] = (table, first)

    def forget(self, sequence: int) -> None:
        for pool in Pool:
            self._edited.pop((sequence, pool), None)

    def move_into(self, window: Window) -> None:
        for (sequence, pool), (table, first) in self._edited.items():
            window.edits.append(TableEdit(sequence, pool, first, table[first:]))
        window.copies, self.copies, self._edited = self.copies, [], {}
