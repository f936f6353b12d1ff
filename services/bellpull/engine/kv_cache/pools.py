"""How large an engine's pools of pages and of recurrent states are."""

from dataclasses import dataclass

from bellpull.engine.config import MOST_DRAFTS, SchedulerConfig
from bellpull.engine.kv_cache.pages import pages_for

SMALLEST_POOL = 256  # tokens
# One live state, and snapshots of the prompt, of the reply and of an earlier conversation.
STATES_PER_SLOT = 4
TOKENS_PER_STATE = 1024


@dataclass(frozen=True)
class PoolSizes:
    pages: int
    sliding_window: int = 0  # a row sees this many positions; 0 without sliding layers
    sliding_pages: int = 0
    states: int = 0  # 0 without recurrent layers


def most_sliding_pages(config: SchedulerConfig, sliding_window: int) -> int:
    """For one sequence: the pages that its next row attends to, and those of a window's rows."""
    rows = max(config.window_tokens, config.whole_rows, MOST_DRAFTS + 1)
    return pages_for(sliding_window + rows) + 1


def size_pools(
    config: SchedulerConfig,
    kv_tokens: int,
    sliding_window: int,
    is_recurrent: bool,
    context: int = 0,
) -> PoolSizes:
    """No pool shrinks when `kv_tokens` grows, so the largest size that fits can be bisected."""
    pages = pages_for(kv_tokens)
    # Memory goes first to a context that was asked for, and only then to keeping old prefixes.
    beyond = max(0, kv_tokens - context)
    sliding_pages = states = 0
    if sliding_window:
        each = most_sliding_pages(config, sliding_window)
        # Up to twice what all slots can hold: the rest keeps the ends of finished conversations.
        sliding_pages = min(pages, max(2 * each, pages_for(beyond) // 2), 2 * config.slots * each)
    if is_recurrent:
        most = STATES_PER_SLOT * (config.slots + 1)
        states = min(most, max(config.slots + 2, beyond // TOKENS_PER_STATE))
    return PoolSizes(pages, sliding_window, sliding_pages, states)
