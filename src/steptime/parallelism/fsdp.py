"""FSDP, or ZeRO-3: weights are sharded, and each unit is gathered just before it runs.

Forward all-gathers a unit while the one before it computes. Backward gathers it again if it
was resharded, and reduce-scatters its gradient. With hybrid sharding those stay in the shard
group, and the last micro-batch all-reduces each shard between the groups.
"""

from collections.abc import Sequence

from msgspec import Struct

from steptime.core.step import Collective, Event, Wait
from steptime.parallelism.pools import ChunkEvents, Pool, waits_for
from steptime.parallelism.units import Unit


class _Wrapped(Struct, frozen=True):
    unit: Unit
    gathers: list[Collective]
    resharded: bool
    scatters: list[Collective]
    across: list[Collective]


def sharded_events(
    units: Sequence[Unit], pools: Sequence[Pool], has_embedding: bool, has_head: bool, tied: bool
) -> ChunkEvents:
    layout, training = pools[0].layout, pools[0].training
    overlap, once = training.overlaps_dp(3), layout.gathers_once

    def wrap(unit: Unit, members: Sequence[Unit], resharded: bool) -> _Wrapped:
        wrapped = _Wrapped(unit, [], resharded, [], [])
        for pool in pools:
            elements = sum(map(pool.elements, members))
            scatter, across = pool.reduce(elements, 1, overlap)
            wrapped.gathers.extend(pool.gather(elements, 1, overlap, once and overlap))
            wrapped.scatters.extend(scatter)
            wrapped.across.extend(across)
        return wrapped

    kinds = {unit: wrap(unit, [unit], layout.reshard) for unit in set(units)}
    plan = [kinds[unit] for unit in units]
    ends = training.framework.fsdp_ends
    if has_embedding and has_head and (ends == "root" or tied):
        plan[0] = wrap(units[0], [units[0], units[-1]], False)
        plan[-1] = wrap(units[-1], [], False)
    elif has_head and ends != "units":
        plan[-1] = wrap(units[-1], units[-1:], False)

    gathering = _forward(plan)
    scatters = [call for wrapped in plan for call in wrapped.scatters]
    return ChunkEvents(
        first_forward=gathering,
        forward=[unit.forward for unit in units] if once else gathering,
        backward=(
            [section for unit in reversed(units) for section in unit.backward]
            if once
            else _backward(plan, last=False) + waits_for(scatters)
        ),
        last_backward=_backward(plan, last=True),
    )


def _forward(plan: list[_Wrapped]) -> list[Event]:
    events: list[Event] = [*plan[0].gathers]
    for index, wrapped in enumerate(plan, 1):
        events += map(Wait, wrapped.gathers)
        events += plan[index].gathers if index < len(plan) else ()
        events.append(wrapped.unit.forward)
    return events


def _backward(plan: list[_Wrapped], last: bool) -> list[Event]:
    again = [wrapped.gathers if wrapped.resharded else [] for wrapped in plan]
    events: list[Event] = [*again[-1]]
    for index in reversed(range(len(plan))):
        wrapped = plan[index]
        events += map(Wait, again[index])
        events += again[index - 1] if index else ()
        events += wrapped.unit.backward
        events += wrapped.scatters
        events += wrapped.across if last else ()
    return events
