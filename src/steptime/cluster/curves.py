"""A measured sweep: time against size for one op on one group."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from statistics import median
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from steptime.core.ops import Op
from steptime.core.options import Count
from steptime.core.units import MAX_SIZE_BYTES


class Point(Struct, frozen=True):
    size_bytes: Annotated[int, Meta(ge=1, le=MAX_SIZE_BYTES)]
    time_s: Annotated[float, Meta(ge=1e-9, le=1e6)]


class Curve(Struct, frozen=True, kw_only=True):
    op: Op
    ranks: Annotated[int, Meta(ge=2, le=2**24)]
    nodes: Count
    points: Annotated[tuple[Point, ...], Meta(min_length=1)]
    """Out-of-place times, by size."""
    groups_per_node: Count = 1
    """Groups of this shape that ran at once on each node."""
    device: str = ""
    hosts: tuple[str, ...] = ()

    @property
    def per_node(self) -> int:
        return max(1, round(self.ranks / self.nodes))

    def covers(self, size_bytes: float) -> bool:
        """With 1% to spare, as nccl-tests rounds sizes down to a multiple of the ranks."""
        return 0.99 * self.points[0].size_bytes <= size_bytes <= 1.01 * self.points[-1].size_bytes

    def time_s(self, size_bytes: float) -> float:
        """Log-log interpolation, which beats any two-parameter fit. Flat beyond the ends."""
        index = bisect_left(self.points, size_bytes, key=lambda point: point.size_bytes)
        if index in (0, len(self.points)):
            return self.points[min(index, len(self.points) - 1)].time_s
        low, high = self.points[index - 1], self.points[index]
        along = math.log(size_bytes / low.size_bytes) / math.log(high.size_bytes / low.size_bytes)
        return low.time_s * math.exp(along * math.log(high.time_s / low.time_s))


def median_points(samples: Iterable[tuple[int, float]]) -> tuple[Point, ...]:
    times = defaultdict(list)
    for size_bytes, time_s in samples:
        times[size_bytes].append(time_s)
    return tuple(Point(size, median(times[size])) for size in sorted(times))


def merged(curves: Iterable[Curve]) -> tuple[Curve, ...]:
    """One curve for each op and shape: at each size, the median of the runs that have it."""
    alike = defaultdict(list)
    for curve in curves:
        alike[curve.op, curve.ranks, curve.nodes, curve.groups_per_node].append(curve)
    return tuple(
        replace(
            runs[0],
            points=median_points((p.size_bytes, p.time_s) for run in runs for p in run.points),
            hosts=tuple(sorted({host for run in runs for host in run.hosts})),
        )
        for _, runs in sorted(alike.items())
    )
