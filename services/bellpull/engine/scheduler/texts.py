"""Chooses the rows of an encoder's window. They are whole texts, since each row sees all of its."""

from bisect import bisect_right

from bellpull.engine.kv_cache.manager import KVCacheManager
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.scheduler.batch import Batch
from bellpull.engine.sequence import Sequence
from bellpull_schemas.window import Output, Span


def _whose_turn(waiting: list[Sequence], turn: int) -> Sequence:
    """Owners take turns, and so do each owner's requests."""
    by_owner: dict[str, dict[str, Sequence]] = {}
    for sequence in waiting:
        by_owner.setdefault(sequence.submit.owner, {}).setdefault(sequence.submit.request, sequence)
    rounds, owner = divmod(turn, len(by_owner))
    oldest_of_each = list(list(by_owner.values())[owner].values())
    return oldest_of_each[rounds % len(oldest_of_each)]


def add_texts(
    batch: Batch, members: list[Sequence], kv_cache: KVCacheManager, budget: int, turn: int
) -> None:
    """One sequence in turn has half the budget, or one text however long. Short ones follow."""
    if not (waiting := [s for s in members if s.is_running and s.rows_left]):
        return
    window, pages = batch.window, kv_cache.pool.size
    shortest_first = sorted(waiting, key=lambda sequence: sequence.rows_left)
    offers = [(_whose_turn(waiting, turn), budget // 2), *((s, budget) for s in shortest_first)]
    for sequence, most_rows in offers:
        done = bisect_right(sequence.text_ends, sequence.kv.computed)
        for text in sequence.submit.texts[done:]:
            fits = batch.rows + text.tokens <= most_rows and pages_for(text.tokens) <= pages
            if batch.rows and not fits:
                break
            start = sequence.kv.computed
            window.tokens += sequence.tokens[start : start + text.tokens]
            window.spans.append(Span(sequence.id, 0, text.tokens, text.second))
            window.outputs.append(Output(sequence.id, batch.rows - 1, text.tokens))
            batch.sequences.append(sequence)
            batch.recipients.append(sequence)
            kv_cache.advance(sequence, text.tokens)
            pages -= pages_for(text.tokens)
