"""Ordering samples so that any held-out prefix has the classes in proportion."""

from dataclasses import dataclass

import torch
from torch import Tensor

_LARGE_GROUP_FRACTION = 0.1


@dataclass(frozen=True)
class GroupOrder:
    """Sample indices in the order in which to hold them out. Those of each group are adjacent."""

    indices: Tensor
    group_ends: Tensor  # the position in `indices` after each group
    covering_size: int  # of the prefix that contains every class that can be held out
    available_size: int  # of the longest prefix that leaves every class in the remainder

    def round_up(self, size: int) -> int:
        """Return the length of the shortest prefix of whole groups with `size` samples or more."""
        ends = self.group_ends[self.group_ends >= size]
        return int(ends[0]) if size and len(ends) else size


def order_groups(labels: Tensor, shuffled: Tensor, groups: Tensor | None = None) -> GroupOrder:
    """Order groups of samples so that any prefix is stratified and includes the rare classes.

    Args:
        labels: The class index of each sample.
        shuffled: A permutation of the sample indices.
        groups: For each sample, the lowest index in its group. By default, its own index.

    Returns:
        The order: one group of each class first, one group of each class last, and the others
        between them in proportion to the classes.
    """
    groups = torch.arange(len(labels)) if groups is None else groups
    roots = shuffled[groups[shuffled] == shuffled]
    sizes = groups.bincount()[roots]
    # A large group would make up most of a held-out split or class, so it comes after the others.
    class_sizes = labels.bincount()[labels[roots]]
    is_large = (sizes > _LARGE_GROUP_FRACTION * len(labels)) | (2 * sizes > class_sizes)
    is_large &= sizes > 1
    by_quantile = (_compute_quantiles(labels[roots]) + is_large).argsort(stable=True)
    roots, sizes = roots[by_quantile], sizes[by_quantile]
    root_ranks = torch.empty_like(groups).index_copy_(0, roots, torch.arange(len(roots)))
    ranks = root_ranks[groups]

    is_last = torch.zeros(len(roots), dtype=torch.bool)
    is_last[_reduce_by_class(ranks, labels, "amax")] = True
    is_first, is_available = torch.zeros_like(is_last), ~is_last[ranks]
    is_first[_reduce_by_class(ranks[is_available], labels[is_available], "amin")] = True
    tiers = is_last.long() - is_first.long()
    return GroupOrder(
        indices=(tiers[ranks] * len(roots) + ranks).argsort(stable=True),
        group_ends=sizes[tiers.argsort(stable=True)].cumsum(0),
        covering_size=int(sizes[is_first].sum()),
        available_size=int(sizes[~is_last].sum()),
    )


def stratify_indices(labels: Tensor, shuffled: Tensor) -> Tensor:
    """Order samples so that any prefix has the classes in proportion.

    Args:
        labels: The class index of each sample.
        shuffled: A permutation of the sample indices.

    Returns:
        The reordered indices. One sample of each class comes last, so that a rare class is never
        entirely held out.
    """
    labels = labels[shuffled]
    quantiles = _compute_quantiles(labels)
    quantiles[_reduce_by_class(torch.arange(len(labels)), labels, "amax")] = 1
    return shuffled[quantiles.argsort(stable=True)]


def _compute_quantiles(labels: Tensor) -> Tensor:
    """Return each sample's position within its class, between 0 and 1."""
    counts, by_class = labels.bincount(), labels.argsort(stable=True)
    ranks = torch.empty_like(labels)
    ranks[by_class] = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[by_class]]
    return (ranks + 0.5) / counts[labels]


def _reduce_by_class(values: Tensor, labels: Tensor, reduction: str) -> Tensor:
    """Return the reduced value for each class that occurs in `labels`."""
    classes, index = labels.unique(return_inverse=True)
    return torch.empty_like(classes).scatter_reduce_(
        0, index, values, reduction, include_self=False
    )
