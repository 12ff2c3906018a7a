"""Pricing a whole `Step`: its time, where that time goes, and its table of collectives."""

from collections import defaultdict

from msgspec import Struct

from steptime.cluster.cluster import Basis
from steptime.cluster.shapes import Shape
from steptime.core.ops import Op, bus_factor
from steptime.core.step import Axis, Collective, Pass, Phase, RankStep, Step
from steptime.core.units import Dtype
from steptime.simulation.schedule import ChunkTimes, play
from steptime.simulation.timeline import Timeline, Timing


class CollectiveRow(Struct, frozen=True, kw_only=True):
    """Like calls on one rank. `size_bytes` is for one call; the rest cover the step."""

    op: Op
    tensor: str
    axis: Axis | None
    group_size: int
    nodes: int
    ranks_per_node: int
    link: str
    dtype: Dtype
    size_bytes: int
    count: int
    when: Phase
    overlapped: bool
    bucketed: bool
    imbalance: float
    bytes_sent_per_rank: float
    time_s: float
    latency_s: float
    exposed_s: float
    basis: Basis

    @property
    def shape(self) -> Shape:
        return Shape(
            ranks=self.group_size,
            nodes=self.nodes,
            per_node=self.ranks_per_node,
            shared=self.nodes > 1,
        )


class Breakdown(Struct, frozen=True, kw_only=True):
    """The parts of a step on its busiest stage. They add up to the step time."""

    compute_s: float
    exposed_s: dict[str, float]
    """By axis; "world" is for calls over all ranks."""
    bubble_s: float
    optimizer_s: float
    waiting_s: float
    """Ranks waiting for the slowest among them."""
    forward_s: float
    backward_s: float
    """The two halves of `compute_s`. Backward includes recomputation."""
    recompute_s: float


class Simulation:
    """A step played on a timeline. The time is found at once, and the detail when asked for."""

    def __init__(self, step: Step, timeline: Timeline) -> None:
        self.step, self.timeline = step, timeline
        self._timings: dict[Pass, Timing] = {}
        tuning = timeline.tuning
        self._overhead_s = tuning.step_overhead_s * timeline.calibration.host
        self._synced = self._synced_s()
        self._update_s = max(self._timing(rank.update).duration_s for rank in step.ranks)
        self._unhurried_s = max(self._synced) + self._update_s + self._overhead_s
        self.time_s = self._unhurried_s * timeline.straggler_factor

    def _timing(self, whole: Pass) -> Timing:
        if whole not in self._timings:
            self._timings[whole] = self.timeline.whole_pass(whole)
        return self._timings[whole]

    def _chunk_times(self, rank: RankStep, handoffs: bool, leads: bool) -> list[ChunkTimes]:
        times, gathered_s, several = [], 0.0, self.step.microbatches > 1
        for chunk in rank.chunks:
            first, last = self._timing(chunk.first_forward), self._timing(chunk.last_backward)
            forward = self._timing(chunk.forward) if several else first
            backward = self._timing(chunk.backward) if several else last
            ahead_s, ahead_delay_s = self._handoff_s(chunk.forward) if handoffs else (0.0, 0.0)
            back_s, back_delay_s = self._handoff_s(chunk.backward) if handoffs else (0.0, 0.0)
            times.append(
                ChunkTimes(
                    forward_s=(
                        forward.duration_s + ahead_s,
                        first.duration_s - first.lead_s + ahead_s,
                    ),
                    backward_s=(backward.duration_s + back_s, last.duration_s + back_s),
                    forward_delay_s=ahead_delay_s,
                    backward_delay_s=back_delay_s,
                    earliest_s=gathered_s + first.lead_s if leads and first.lead_s else 0.0,
                )
            )
            gathered_s += max(first.link_s)
        return times

    def _handoff_s(self, whole: Pass) -> tuple[float, float]:
        """How long the sender is held up, and how long the message then takes."""
        if whole.handoff is None:
            return 0.0, 0.0
        seconds = self.timeline.price(whole.handoff).time_s
        return (0.0, seconds) if whole.handoff.overlap else (seconds, 0.0)

    def _ends(self, handoffs: bool, leads: bool) -> list[list[float]]:
        alike = {rank.chunks: rank for rank in self.step.ranks}
        times = {key: self._chunk_times(rank, handoffs, leads) for key, rank in alike.items()}
        stages = [times[rank.chunks] for rank in self.step.ranks]
        return play(self.step.schedule, self.step.microbatches, stages)

    def _synced_s(self) -> list[float]:
        """When each stage has its gradients. A chunk's reductions queue behind the last one's."""
        synced = []
        for rank, ends in zip(self.step.ranks, self._ends(True, True), strict=True):
            done_s = 0.0
            for chunk, end_s in zip(reversed(rank.chunks), reversed(ends), strict=True):
                last = self._timing(chunk.last_backward)
                done_s = max(done_s + max(last.link_s), end_s + last.tail_s)
            synced.append(done_s + self._timing(rank.sync).duration_s)
        return synced

    def _passes(self, rank: RankStep) -> list[tuple[Pass, int]]:
        others = self.step.microbatches - 1
        passes = []
        for chunk in rank.chunks:
            passes += [(chunk.first_forward, 1), (chunk.last_backward, 1)]
            passes += [(chunk.forward, others), (chunk.backward, others)] if others else []
        return passes

    def stage_busy_s(self) -> list[float]:
        """The time each stage spends in its forward and backward passes."""
        return [
            sum(
                count * (self._timing(whole).duration_s - self._timing(whole).lead_s)
                for whole, count in self._passes(rank)
            )
            for rank in self.step.ranks
        ]

    def explain(self, stage: int | None = None) -> tuple[Breakdown, list[CollectiveRow], int]:
        """The breakdown, and the collectives of a stage: by default the busiest, which is returned.

        What pipeline messages and once-a-step collectives add is found by playing the
        schedule without them.
        """
        busy = self.stage_busy_s()
        busiest = max(range(len(busy)), key=lambda index: busy[index])
        bare_s = max(map(max, self._ends(False, False)))
        handed_s = max(map(max, self._ends(True, False)))
        added = (max(0.0, handed_s - bare_s), max(0.0, max(self._synced) - handed_s))

        rank = self.step.ranks[busiest]
        inside = self._tally(rank)
        exposed: dict[str, float] = defaultdict(float)
        exposed["pp"], exposed["dp"] = added
        for (call, _), (_, seconds) in inside.items():
            exposed[call.group.axis or "world"] += seconds
        update = max((self._timing(r.update) for r in self.step.ranks), key=lambda t: t.duration_s)
        for call, seconds in update.exposed.items():
            exposed[call.group.axis or "world"] += seconds

        compute = {"forward": 0.0, "backward": 0.0}
        waiting_s, recompute_s = self.time_s - self._unhurried_s, 0.0
        for whole, count in self._passes(rank):
            compute[whole.phase] += count * self._timing(whole).compute_s
            waiting_s += count * self._timing(whole).waiting_s
            for section, times in self._timing(whole).sections.items():
                if section.phase == "recompute":
                    recompute_s += count * times * self.timeline.section(section).compute_s
        breakdown = Breakdown(
            compute_s=sum(compute.values()),
            exposed_s={
                axis: seconds for axis, seconds in sorted(exposed.items()) if seconds > 1e-9
            },
            bubble_s=max(0.0, bare_s - busy[busiest]) if len(busy) > 1 else 0.0,
            optimizer_s=update.compute_s + self._overhead_s,
            waiting_s=waiting_s,
            forward_s=compute["forward"],
            backward_s=compute["backward"],
            recompute_s=recompute_s,
        )
        stage = busiest if stage is None else stage
        return breakdown, self._rows(self.step.ranks[stage], *added), stage

    def _tally(self, rank: RankStep) -> dict[tuple[Collective, Phase], list[float]]:
        """Calls and exposed time within the forward and backward passes, early calls aside."""
        tally: dict[tuple[Collective, Phase], list[float]] = defaultdict(lambda: [0, 0.0])

        def add(timing: Timing, phase: Phase, times: int) -> None:
            for call, count in timing.calls.items():
                entry = tally[call, phase]
                entry[0] += times * count
                entry[1] += 0.0 if call.early else times * timing.exposed.get(call, 0.0)
            for section, count in timing.sections.items():
                add(self.timeline.section(section), section.phase, times * count)

        for whole, times in self._passes(rank):
            add(self._timing(whole), whole.phase, times)
        return tally

    def _rows(self, rank: RankStep, handoff_s: float, sync_s: float) -> list[CollectiveRow]:
        tally = self._tally(rank)
        sends: dict[tuple[Collective, Phase], float] = defaultdict(float)
        edges: dict[tuple[Collective, Phase], float] = defaultdict(float)
        for whole, times in self._passes(rank):
            if whole.handoff is not None:
                tally[whole.handoff, whole.phase][0] += times
                sends[whole.handoff, whole.phase] += times
            timing = self._timing(whole)
            leading = [pair for pair in timing.exposed.items() if pair[0].early]
            for call, seconds in (*leading, *timing.outlasting.items()):
                edges[call, whole.phase] += seconds
        for whole in (rank.sync, rank.update):
            timing = self._timing(whole)
            for call, count in timing.calls.items():
                tally[call, "update"][0] += count
                if whole is rank.sync:
                    edges[call, "update"] += timing.exposed[call]
                else:
                    tally[call, "update"][1] += timing.exposed[call]
        for shares, total_s in ((sends, handoff_s), (edges, sync_s)):
            weight = sum(shares.values())
            for key, share in shares.items():
                tally[key][1] += total_s * share / weight if weight else 0.0

        merged: dict[tuple[object, ...], tuple[Collective, Phase, list[float]]] = {}
        for (call, phase), (calls, exposed_s) in tally.items():
            like = (call.op, call.tensor, call.size_bytes, call.dtype, call.group, call.overlap)
            totals = merged.setdefault((*like, phase), (call, phase, [0, 0.0]))[2]
            totals[0] += calls
            totals[1] += exposed_s
        rows = [self._row(call, phase, int(n), s) for call, phase, (n, s) in merged.values()]
        phases = ("forward", "recompute", "backward", "update")
        return sorted(
            rows, key=lambda r: (r.axis or "world", -r.group_size, phases.index(r.when), -r.time_s)
        )

    def _row(self, call: Collective, phase: Phase, count: int, exposed_s: float) -> CollectiveRow:
        fabric, price = self.timeline.fabric, self.timeline.price(call)
        shape = fabric.shape(call.group)
        return CollectiveRow(
            op=call.op,
            tensor=call.tensor,
            axis=call.group.axis,
            group_size=call.group.size,
            nodes=shape.nodes,
            ranks_per_node=shape.per_node,
            link=fabric.link_name(shape),
            dtype=call.dtype,
            size_bytes=call.size_bytes,
            count=count,
            when=phase,
            overlapped=call.overlap,
            bucketed=call.bucketed,
            imbalance=call.imbalance,
            bytes_sent_per_rank=count * call.size_bytes * bus_factor(call.op, call.group.size),
            time_s=count * price.time_s,
            latency_s=count * price.latency_s,
            exposed_s=min(exposed_s, count * price.time_s),
            basis=price.basis,
        )
