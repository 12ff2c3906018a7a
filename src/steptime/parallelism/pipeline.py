"""Pipeline parallelism: which layers each stage holds, and what stages send each other."""

from steptime.core.step import Collective, Event, Group, Section
from steptime.models.model import Model
from steptime.parallelism.flow import Site
from steptime.parallelism.layout import Layout
from steptime.parallelism.units import EMBEDDING, HEAD, TIED_HEAD, layer_places

Places = tuple[int, ...]


def spread_layers(depth: int, chunks: int, embedding_slot: bool) -> tuple[int, ...]:
    """As even as can be. Spare layers go late, where fewer micro-batches are in flight,
    but never on the last chunk, which also has the head."""
    slots = embedding_slot and chunks > 1
    each, spare = divmod(depth + 2 * slots, chunks)
    counts = [each] * (chunks - 1 - spare) + [each + 1] * spare + [each]
    counts[0] -= slots
    counts[-1] -= slots
    return tuple(counts)


def stage_chunks(model: Model, pp: int, counts: tuple[int, ...]) -> tuple[tuple[Places, ...], ...]:
    """For each stage, the units in each of its chunks. Chunks are dealt to the stages in turn."""
    places, chunks, start = layer_places(model), [], 0
    for count in counts:
        chunks.append(places[start : start + count])
        start += count
    chunks[0] = (EMBEDDING, *chunks[0])
    chunks[-1] = (*chunks[-1], TIED_HEAD if model.tied and pp == 1 else HEAD)
    return tuple(tuple(chunks[stage::pp]) for stage in range(pp))


class Handoffs:
    """A micro-batch's activations go to the next stage, and their gradients come back."""

    def __init__(self, site: Site, layout: Layout) -> None:
        framework = site.framework
        elements = site.own_tokens * site.model.hidden
        scattered = framework.scatters_handoff and layout.tp > 1 and not layout.sp
        self.forward, self.backward = (
            site.call(
                "send_recv",
                tensor,
                elements / layout.tp if scattered else elements,
                layout.pp_group,
                overlap=layout.schedule in framework.async_handoff,
            )
            for tensor in ("activations", "act. gradients")
        )
        gather = site.call("all_gather", "stage input", elements, site.part.tp_group)
        self.on_receipt: dict[str, tuple[Event, ...]] = {
            phase: (Section(phase, (gather,)),) if scattered else ()
            for phase in ("forward", "backward")
        }


def tied_gradient(site: Site, layout: Layout, elements: int) -> Collective:
    """The first and last stages each hold the tied table, and sum its gradient."""
    ends = Group(axis="pp", size=2, stride=layout.pp_group.stride * (layout.pp // 2))
    return site.call("all_reduce", "tied embedding", elements, ends, dtype=site.training.grad_dtype)
