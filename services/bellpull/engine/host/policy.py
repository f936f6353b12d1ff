"""What to do for a model that is wanted and not loaded: a pure function of the host's state."""

from typing import Literal, NamedTuple

from bellpull.engine.host.source import Need

# A model's requests may have short pauses between them, and the first comes only after its load.
IDLE_S = 1.0
# Once a model has waited this long, one that has been loaded as long takes no more requests.
TURN_S = 15.0


class Resident(NamedTuple):
    """A model that was loaded on demand."""

    name: str
    held_bytes: int
    loaded_s: float  # for how long
    unused_s: float  # since its latest request began
    has_work: bool
    is_unloading: bool

    @property
    def is_idle(self) -> bool:
        return not self.has_work and not self.is_unloading and self.unused_s >= IDLE_S


class Decision(NamedTuple):
    action: Literal["load", "unload", "wait", "refuse"]
    resident: str = ""  # to unload


def least_recently_used(residents: list[Resident]) -> str:
    return max(residents, key=lambda resident: resident.unused_s).name


def decide(need: Need, residents: list[Resident], most_residents: int, waited_s: float) -> Decision:
    """`most_residents` is 0 for no limit."""
    if need.is_roomy and not 0 < most_residents <= len(residents):
        return Decision("load")
    if not residents:
        return Decision("refuse" if need.problem else "load")
    if need.missing_bytes > sum(resident.held_bytes for resident in residents):
        return Decision("refuse")
    if idle := [resident for resident in residents if resident.is_idle]:
        return Decision("unload", least_recently_used(idle))
    # Without turns, a model that is never idle would keep the other out for ever.
    due = [resident for resident in residents if resident.loaded_s >= TURN_S]
    if waited_s >= TURN_S and due and not any(resident.is_unloading for resident in residents):
        return Decision("unload", least_recently_used(due))
    return Decision("wait")
