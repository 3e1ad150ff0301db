"""Sorting and reducing inside groups, such as (image, class). Ties always go to the earlier row."""

import torch
from torch import Tensor


def sort_key(group: Tensor, values: Tensor) -> Tensor:
    """(N,) int64 that orders rows by group (0 to 2**31), then by value at float32 precision."""
    bits = (values.detach().float() + 0.0).view(torch.int32)  # adding 0 turns -0.0 into 0.0
    return (group << 32) + (bits ^ ((bits >> 31) & 0x7FFFFFFF))


def best_first(scores: Tensor, group: Tensor) -> Tensor:
    """(N,) row order: by group, then by falling score."""
    if scores.dtype != torch.float64:
        return sort_key(group, -scores).argsort(stable=True)
    bits = (0.0 - scores.detach()).view(torch.int64)  # integers sort several times faster than floats
    order = (bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)).argsort(stable=True)
    return order[group[order].argsort(stable=True)]


def position_in_run(group: Tensor) -> Tensor:
    """For (N,) sorted groups, each row's position in its own, from 0."""
    rows = torch.arange(len(group), device=group.device)
    return rows - (rows * (group != group.roll(1))).cummax(0).values


def rank_in_group(scores: Tensor, group: Tensor) -> Tensor:
    """(N,) each row's rank by score in its group; the best has 0."""
    order = best_first(scores, group)
    return torch.empty_like(order).scatter_(0, order, position_in_run(group[order]))


def group_max(values: Tensor, group: Tensor, size: int) -> Tensor:
    """(size,) the largest of the (N,) values in each group; 0 for a group without rows."""
    return values.new_zeros(size).scatter_reduce(0, group, values, "amax", include_self=False)


def expand_ranges(start: Tensor, count: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """List the ranges ``start[k] .. start[k] + count[k]``: (total,) each item's ``k``, and the item."""
    owner = torch.repeat_interleave(count, output_size=total)
    shift = start + count - count.cumsum(0)
    return owner, shift.index_select(0, owner).add_(torch.arange(len(owner), device=owner.device))
