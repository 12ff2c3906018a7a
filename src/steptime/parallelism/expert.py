"""Expert parallelism: an all-to-all takes each token to its top-k experts, and one brings it back.

Every rank waits for the busiest, so imbalance scales the transfer, the matmuls and the memory.
"""

from msgspec.structs import replace

from steptime.core.ops import Op
from steptime.core.step import Collective, Event, Stream
from steptime.models.model import Experts
from steptime.parallelism.flow import Flow, Site, chain
from steptime.parallelism.operators import activation, local, projection


def inside_tp_region(site: Site) -> bool:
    """Whether the experts sit between a dense MLP's TP collectives, and need none of their own."""
    part = site.part
    return part.tp > 1 and (not part.sp or (part.ep == 1 and part.expert_tp == part.tp))


def most_imbalance(experts: Experts, ep: int) -> float:
    """A rank can get at most every copy of every token, and one copy for each of its experts."""
    return min(ep, experts.count / experts.top_k)


def route(site: Site, experts: Experts) -> Flow:
    rows, router = site.own_tokens, experts.router(site.model.hidden)
    # Softmax, top-k, the balancing loss and sorting are many small kernels.
    choose = (Stream(24 * rows * experts.count, 20),)
    return chain(
        local(site, projection(site, "route", [router], rows, fp8=False)),
        site.kernels("route", choose, choose, 8 * rows * experts.count),
    )


def routed_experts(site: Site, experts: Experts) -> Flow:
    part, hidden = site.part, site.model.hidden
    imbalance = min(site.training.imbalance, most_imbalance(experts, part.ep))
    sent = site.tokens / part.tp * experts.top_k
    rows = sent * part.expert_tp * imbalance
    here = max(1, experts.count // part.ep)
    up, down = (linear.shard(part.expert_tp) for linear in experts.each.linears(hidden))

    # Tokens are sorted by destination, and again by expert if a rank holds several.
    twice = part.ep > 1 and here > 1 and site.training.dispatcher != "deepep"
    copies = rows * hidden
    sort = (Stream(2 * copies * (1 + 1 / experts.top_k + 2 * twice), 2 + 2 * twice),)
    there, back = _transfers(site, experts, sent * hidden, imbalance)
    # Megatron weights a token's copies inside the activation. Otherwise the outputs are kept.
    outputs = 0 if site.framework.megatron_kernels else 2 * sent * hidden
    return chain(
        site.flow("route", there, back),
        site.kernels("route", sort, sort, site.input_bytes * copies, 4 * copies),
        local(site, projection(site, "up", [up], rows, experts=here)),
        activation(site, experts.each, rows * down.inputs),
        local(site, projection(site, "down", [down], rows, experts=here)),
        site.kernels("route", sort, sort, outputs),
        site.flow("route", back, there),
    )


def _transfers(
    site: Site, experts: Experts, elements: float, imbalance: float
) -> tuple[tuple[Event, ...], tuple[Event, ...]]:
    """The collectives that take tokens to their experts, and those that bring them back."""
    part, training = site.part, site.training
    there: list[Event] = []
    back: list[Event] = []
    if part.ep > 1:
        exchange = replace(
            site.call("all_to_all", "tokens", elements, part.ep_group, overlap=training.ep_overlap),
            imbalance=imbalance,
            copies=experts.top_k if training.dispatcher == "deepep" else 0,
        )
        there.append(exchange)
        back.append(exchange)
    if part.expert_tp > 1 and not (part.ep == 1 and inside_tp_region(site)):

        def call(op: Op) -> Collective:
            whole = site.call(op, "expert tokens", elements * part.expert_tp, part.expert_tp_group)
            return replace(whole, imbalance=imbalance)

        there.append(call("all_gather"))
        back.insert(0, call("reduce_scatter"))
    return tuple(there), tuple(back)
