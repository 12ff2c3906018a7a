"""Rules about a step's collectives. They read only priced rows, whatever the step came from."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from steptime.cluster.fabric import Fabric
from steptime.cluster.shapes import Shape
from steptime.core.findings import Finding, Severity
from steptime.core.step import Axis
from steptime.core.units import format_size, format_time, plural
from steptime.simulation.explain import Breakdown, CollectiveRow

_WORTH_A_WARNING = 0.02
_MANY_CALLS = 100
_AXIS_NAMES = {
    "dp": "Data-parallel",
    "tp": "Tensor-parallel",
    "cp": "Context-parallel",
    "pp": "Pipeline",
    "ep": "Expert-parallel",
}
_LESS_EXPOSED = {
    "dp": "Give each GPU more tokens a pass (--micro-batch), or shard over fewer nodes "
    "(--shard-group).",
    "tp": "Lower --tp, or run it beside the matmuls with --sp --tp-overlap.",
    "cp": "Lower --cp, or try another --cp-comm.",
    "pp": "Lower --vpp, or add --sp so that each rank sends only its share.",
    "ep": "Lower --ep, or try --dispatcher deepep and --ep-overlap.",
}


class PricedStep(Struct, frozen=True):
    time_s: float
    breakdown: Breakdown
    rows: Sequence[CollectiveRow]
    fabric: Fabric

    def severity(self, lost_s: float) -> Severity:
        return "warning" if lost_s >= _WORTH_A_WARNING * self.time_s else "info"

    def share(self, seconds: float) -> str:
        return f"{format_time(seconds)} ({seconds / self.time_s:.1%} of the step)"


def communication_findings(step: PricedStep) -> list[Finding]:
    rules = (_placement, _small_messages, _no_overlap, _imbalance, _gradient_dtype, _exposed, _busy)
    return [finding for rule in rules for finding in rule(step)]


def _placement(step: PricedStep) -> Iterator[Finding]:
    fabric = step.fabric
    for axis in ("tp", "ep"):
        rows = [row for row in step.rows if row.axis == axis and row.nodes > 1]
        if not rows:
            continue
        ranks = min(rows[0].group_size, fabric.node_size)
        inside = Shape(ranks=ranks, nodes=1, per_node=ranks)
        time_s, exposed_s = sum(r.time_s for r in rows), sum(r.exposed_s for r in rows)
        local_s = sum(
            row.count * fabric.price(row.op, row.size_bytes * row.imbalance, inside).time_s
            for row in rows
        )
        lost_s = exposed_s * max(0.0, 1 - local_s / time_s)
        degree = "--tp" if axis == "tp" else "ep x expert tp"
        yield Finding(
            code="placement",
            severity="warning" if exposed_s > 0.001 * step.time_s else "info",
            message=f"{_AXIS_NAMES[axis]} groups cross nodes, which costs {step.share(lost_s)}.",
            evidence=f"A group has {rows[0].shape}. Its collectives take {format_time(time_s)} "
            f"over the network, and would take {format_time(local_s)} inside a node.",
            fix=f"Make {degree} divide the node's {fabric.node_size} GPUs, and find the memory "
            "with --pp or --zero 3."
            + (" If you cannot, DeepEP and overlap cut the cost." if axis == "ep" else ""),
        )


def _small_messages(step: PricedStep) -> Iterator[Finding]:
    alike = defaultdict(list)
    for row in step.rows:
        alike[row.bucketed, row.axis, row.op, row.shape].append(row)
    small: dict[tuple[bool, Axis | None], list[CollectiveRow]] = defaultdict(list)
    for (bucketed, axis, op, shape), rows in alike.items():
        half = step.fabric.half_bandwidth_bytes(op, shape)
        count = sum(row.count for row in rows)
        if bucketed and count > 1:
            if sum(row.size_bytes * row.count for row in rows) / count < half:
                small[True, axis] += rows
        elif not bucketed:
            small[False, axis] += [row for row in rows if row.size_bytes < half]

    for (bucketed, axis), rows in small.items():
        count = sum(row.count for row in rows)
        lost_s = sum(row.exposed_s * row.latency_s / row.time_s for row in rows)
        latency_s = sum(row.latency_s for row in rows)
        if not bucketed and (count < _MANY_CALLS or lost_s < 0.005 * step.time_s):
            continue
        worst = max(rows, key=lambda row: row.time_s)
        half = step.fabric.half_bandwidth_bytes(worst.op, worst.shape)
        good = step.fabric.good_bucket_bytes(worst.op, worst.shape)
        if bucketed:
            message = "Gradient buckets are below the half-bandwidth size."
            fix = f"Use --bucket-size {format_size(good).replace(' ', '')}."
        else:
            message = f"{plural(count, 'small collective')} a step on {axis or 'all ranks'}."
            fix = "Use a larger --micro-batch, or a smaller group."
            if axis == "dp":
                fix = "Shard over fewer ranks with --shard-group, or wrap several layers as one."
        yield Finding(
            code="small_messages",
            severity=step.severity(lost_s),
            message=message,
            evidence=f"{plural(worst.count, 'call')} of {worst.op} carry "
            f"{format_size(worst.size_bytes)} each, and this group needs {format_size(half)} "
            f"to reach half its bandwidth. Latency takes {format_time(latency_s)} a step; "
            f"exposed, {step.share(lost_s)}.",
            fix=fix,
        )


def _no_overlap(step: PricedStep) -> Iterator[Finding]:
    rows = [
        row
        for row in step.rows
        if row.axis == "dp"
        and not row.overlapped
        and (row.op, row.when) != ("all_gather", "update")
    ]
    if rows:
        exposed_s = sum(row.exposed_s for row in rows)
        yield Finding(
            code="no_overlap",
            severity=step.severity(exposed_s),
            message="Data-parallel communication does not overlap compute.",
            evidence=f"It leaves {step.share(exposed_s)} exposed, while the backward passes "
            f"compute for {format_time(step.breakdown.backward_s)}.",
            fix="Turn overlap on (--dp-overlap): --overlap-grad-reduce in Megatron, "
            "overlap_comm in DeepSpeed.",
        )


def _imbalance(step: PricedStep) -> Iterator[Finding]:
    rows = [row for row in step.rows if row.imbalance > 1.1 and row.op == "all_to_all"]
    if rows:
        ratio = max(row.imbalance for row in rows)
        extra_s = sum(row.time_s - row.latency_s for row in rows) * (1 - 1 / ratio)
        yield Finding(
            code="imbalance",
            severity="warning",
            message=f"The busiest expert rank gets {ratio:g} times the mean load.",
            evidence=f"Every rank waits for it. The all-to-alls take {step.share(extra_s)} "
            "longer, and its expert matmuls and activations grow by the same ratio.",
            fix="Watch tokens per expert, and even them out with a balancing loss, a router "
            "bias or a capacity factor.",
        )


def _gradient_dtype(step: PricedStep) -> Iterator[Finding]:
    rows = [row for row in step.rows if row.axis == "dp" and row.dtype == "fp32"]
    exposed_s = sum(row.exposed_s for row in rows)
    if exposed_s >= _WORTH_A_WARNING * step.time_s:
        yield Finding(
            code="gradient_dtype",
            severity="info",
            message="Gradients are reduced in fp32, twice the bytes of bf16.",
            evidence=f"Those reductions leave {step.share(exposed_s)} exposed.",
            fix="Try --grad-dtype bf16 if the framework allows it, and check the loss curve "
            "against an fp32 run: sums over many ranks lose precision.",
        )


def _busy(step: PricedStep) -> Iterator[Finding]:
    rows = [row for row in step.rows if row.nodes > 1]
    time_s, exposed_s = sum(row.time_s for row in rows), sum(row.exposed_s for row in rows)
    if time_s - exposed_s >= 0.5 * step.time_s:
        yield Finding(
            code="busy_network",
            severity="info",
            message=f"The network is busy for {step.share(time_s)}, mostly hidden.",
            evidence="So this time rests on overlap working and on the network's bandwidth. "
            "If either falls short, the step slows at once.",
            fix="Measure the network at this scale, and time a few steps before a long run.",
        )


def _exposed(step: PricedStep) -> Iterator[Finding]:
    for axis, fix in _LESS_EXPOSED.items():
        rows = [row for row in step.rows if row.axis == axis]
        exposed_s = step.breakdown.exposed_s.get(axis, 0.0)
        explained = any(
            (axis in ("tp", "ep") and row.nodes > 1)
            or (axis == "dp" and row.op != "all_gather" and not row.overlapped)
            for row in rows
        )
        if rows and exposed_s >= 0.2 * step.time_s and not explained:
            yield Finding(
                code="exposed_communication",
                severity="warning",
                message=f"{_AXIS_NAMES[axis]} communication holds up {step.share(exposed_s)}.",
                evidence=f"It takes {format_time(sum(row.time_s for row in rows))} in all, "
                f"beside {format_time(step.breakdown.compute_s)} of compute.",
                fix=fix,
            )
