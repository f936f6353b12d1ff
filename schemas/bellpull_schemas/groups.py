"""Which of an engine's slots belong to which group. Groups differ by one slot at most."""


def group_of(slot: int, slots: int, groups: int) -> int:
    return slot * groups // slots


def slots_of(group: int, slots: int, groups: int) -> range:
    return range(-(-group * slots // groups), -(-(group + 1) * slots // groups))
