"""Finds the nodes at which a format loses what the outputs need, from those that have to stay in fp32."""

from dataclasses import dataclass

import numpy as np

from bisect_trt.diagnose.causes import Loss, built_up, name_loss
from bisect_trt.diagnose.keeping import Keeping
from bisect_trt.diagnose.neighbourhoods import connected, with_followers
from bisect_trt.grouping import grouped


@dataclass(frozen=True)
class PrecisionFaults:
    # Earliest first.
    losses: list[Loss]
    keeping: Keeping


def find_precision_faults(keeping: Keeping) -> PrecisionFaults | None:
    """None means that no one node is at fault."""
    subject, own_errors, amplifiers = keeping.subject, keeping.own_errors, keeping.amplifiers
    is_certain = bool(own_errors) and keeping.is_certain
    if not (is_certain or (amplifiers and keeping.nearby)):
        return None
    graph, needed = subject.graph, keeping.nearby
    clusters = [(nodes, with_followers(subject, nodes)) for nodes in connected(graph, needed)]
    clusters = [(nodes, reach) for nodes, reach in clusters if not amplifiers.isdisjoint(reach)]
    named = {name for _, reach in clusters for name in reach}
    clusters += [((name,), (name,)) for name in keeping.leaps_left if name not in named]
    if not (clusters or needed) and np.isinf(keeping.damage).any():
        clusters = [((name,), (name,)) for name in graph.in_order(amplifiers)[:1]]
    losses = _harmful([name_loss(subject, *cluster, own_errors) for cluster in clusters], keeping)
    losses.sort(key=lambda loss: graph.position[loss.source])
    return PrecisionFaults(losses or [built_up(subject, needed or keeping.seeds, own_errors)], keeping)


def _harmful(losses: list[Loss], keeping: Keeping) -> list[Loss]:
    """A cure also takes in nodes that only add to the error a little, and those are no fault."""
    kinds = grouped(losses, lambda loss: (loss.cause, keeping.subject.graph.node(loss.source).op))

    def is_harmful(alike: list[Loss]) -> bool:
        nodes = {name for loss in alike for name in loss.nodes}
        return not nodes.isdisjoint(keeping.leaps_left) or keeping.does_harm(nodes)

    harmful = filter(is_harmful, kinds.values()) if len(kinds) > 1 else ()
    return [loss for alike in harmful for loss in alike] or losses
