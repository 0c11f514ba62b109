"""Putting the measured layers in order of blame."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from calib.compare.layers.matching import Match
from calib.compare.results import LayerComparison
from calib.graph.walk import graph_of, subgraphs
from calib.objective.loss import Errors, Loss

# A sound 8-bit layer keeps over 25 dB. One with four times the noise of the better layers stands out from them.
_GROSS_DB, _FAR_BELOW_DB = 20.0, 6.0
# A share is shown from so many standard errors. A few samples may agree by luck, so they are taken to vary at least
# this much. In draws of 3 to 48 of resnet18's samples, at most 1% of the shares were then shown and over 0.1 off.
_STANDARD_ERRORS, _LEAST_DEVIATION = 4, 1 / 8


def with_partners(
    matches: Sequence[Match], rows: Sequence[LayerComparison], alone: Collection[int]
) -> list[LayerComparison]:
    """Point each layer that was not measured `alone` at the next one that was, which its error flows into."""
    partners = {matches[index].node: rows[index].name for index in alone}
    for node in reversed(graph_of(next(match.node for match in matches if match.probe))):
        later = (partners.get(reader) for value in node.outputs for reader in value.consumers())
        if partner := partners.get(node) or next(filter(None, later), None):
            partners[node] = partner
            partners |= {inner: partner for body in subgraphs(node) for inner in body.all_nodes()}
    return [
        row if index in alone else replace(row, measured_with=partners.get(matches[index].node))
        for index, row in enumerate(rows)
    ]


def rank_layers(rows: Sequence[LayerComparison]) -> tuple[LayerComparison, ...]:
    """By sensitivity. A layer that errs grossly by itself is to blame for its partner's error, and goes before it."""
    own = [row.own_sqnr_db for row in rows if row.own_sqnr_db is not None]
    gross = min(_GROSS_DB, max(statistics.quantiles(own, n=4) if len(own) > 1 else [0]) - _FAR_BELOW_DB)
    sensitivities = {row.name: row.harm_sqnr_db for row in rows}
    blamed = [
        replace(row, harm_sqnr_db=sensitivities[row.measured_with])
        if row.measured_with and row.own_sqnr_db is not None and row.own_sqnr_db < gross
        else row
        for row in rows
    ]
    order = sorted((row.harm_sqnr_db, index) for index, row in enumerate(blamed) if row.harm_sqnr_db is not None)
    ranks = {index: rank for rank, (_, index) in enumerate(order, 1)}
    return tuple(replace(row, rank=ranks.get(index)) for index, row in enumerate(blamed))


def clear_share(loss: Loss, before: Sequence[Errors], after: Sequence[Errors], weights: Sequence[int]) -> float | None:
    """The share of the loss that went, unless other samples might well show none. Each counts `weights` times."""
    repeated = np.repeat(range(len(weights)), weights)
    whole, left = (loss.worst([errors[index] for index in repeated]) for errors in (before, after))
    old, new = (np.multiply([loss.worst([one]) for one in errors], weights) for errors in (before, after))
    if not whole or len(weights) < 2:
        return None
    deviation = np.std(new - old * new.sum() / old.sum(), ddof=1) / old.mean()
    share = 1 - left / whole
    return share if share > _STANDARD_ERRORS * max(deviation, _LEAST_DEVIATION) / len(weights) ** 0.5 else None


def with_shares(rows: Sequence[LayerComparison], shares: Mapping[str, float]) -> tuple[LayerComparison, ...]:
    """Layers that were tried in float go first, by what that gained. One that is blamed takes its partner's share."""
    takers = {row.measured_with: row.name for row in rows if row.rank and row.measured_with}
    own = {takers.get(name, name): share for name, share in shares.items()}
    order = sorted((row for row in rows if row.rank), key=lambda row: (-own.get(row.name, -1), row.rank))
    ranks = {row.name: rank for rank, row in enumerate(order, 1)}
    return tuple(replace(row, rank=row.rank and ranks[row.name], error_share=own.get(row.name)) for row in rows)
