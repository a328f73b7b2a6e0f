"""`--sample N` runs one case in N of each slow test, which keeps CI to about twenty minutes on two cores."""

from collections import defaultdict
from zlib import crc32

SLOW = ("toolchain", "ascend", "engines")  # each of their cases compiles a kernel, interprets one or starts an engine


def sampled(items, share):
    """Every test keeps a case on every back end. The choice is fixed, and alike in tests that share their cases."""
    groups = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and any(map(item.get_closest_marker, SLOW)):
            marks = frozenset(mark.name for mark in item.iter_markers())  # so a case that skips stands for no other
            groups[item.nodeid.partition("[")[0], repr(item.callspec.params.get("runner")), marks].append(item)
    left_out = set()
    for group in groups.values():
        group.sort(key=lambda item: crc32(item.callspec.id.encode()))
        left_out.update(group[-(-len(group) // share) :])
    return [item for item in items if item not in left_out]
