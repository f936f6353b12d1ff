"""Who holds which page of a pool, and which pages can be found again by their hash."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import islice

from bellpull_schemas.pages import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """A page is free, held by sequences, or idle: held by none, but cached until it is needed."""

    def __init__(
        self, size: int, is_memory_short: Callable[[], bool], lists_changes: bool = False
    ) -> None:
        self.size = size
        self._lists_changes = lists_changes  # whether `take_changes` reports to the allocator
        self._is_memory_short = is_memory_short
        self.touched = 0  # pages from here on were never used, so they take no memory yet
        self._free: list[int] = []
        self.holders: dict[int, int] = {}  # the reference count of each page that is held
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}  # whether each is now cached

    @property
    def held(self) -> int:
        return len(self.holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - self.held

    def find(self, page_hash: bytes) -> int | None:
        return self._by_hash.get(page_hash)

    def take(self) -> int:
        """A page with one holder, evicting an idle one if it must. `available` must not be 0."""
        if self._free:
            page = self._free.pop()
        elif self.touched < self.size and not (self._idle and self._is_memory_short()):
            # The cache grows only into memory that nobody else has come to need since the start.
            page = self.touched
            self.touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            self._unpublish(page)
        self.holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1

    def unshare(self, pages: list[int], index: int) -> tuple[int, int]:
        """Copy on write: replaces a shared page in a table, and returns (source, target)."""
        shared, pages[index] = pages[index], self.take()
        self.release([shared])
        return shared, pages[index]

    def release(self, pages: list[int], is_worth_keeping: bool = True) -> None:
        """Pages that are not worth keeping stay cached too, but are the first to be evicted."""
        # Last page first, so that a prefix outlives the pages that are useless without it.
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page] == 0:
                del self.holders[page]
                if page in self._hash_of:
                    self._idle[page] = None
                    self._idle.move_to_end(page, last=is_worth_keeping)
                else:
                    self._free.append(page)

    def publish(self, page: int, page_hash: bytes) -> None:
        """Makes a full page findable, unless another with the same hash already is."""
        if page_hash not in self._by_hash:
            self._by_hash[page_hash] = page
            self._hash_of[page] = page_hash
            if self._lists_changes:
                self._changes[page_hash] = True

    def forget(self, page_hash: bytes) -> None:
        """Frees the idle page that has this hash, if there is one."""
        if (page := self._by_hash.get(page_hash, -1)) in self._idle:
            del self._idle[page]
            self._unpublish(page)
            self._free.append(page)

    def forget_idle(self) -> None:
        for page in list(self._idle):
            self.forget(self._hash_of[page])

    def _unpublish(self, page: int) -> None:
        page_hash = self._hash_of.pop(page)
        del self._by_hash[page_hash]
        if self._lists_changes:
            self._changes[page_hash] = False

    def take_changes(self, most: int) -> list[tuple[bytes, bool]]:
        changes = list(islice(self._changes.items(), most))
        for page_hash, _ in changes:
            del self._changes[page_hash]
        return changes

    def restart_changes(self) -> None:
        self._changes = dict.fromkeys(self._by_hash, True)
