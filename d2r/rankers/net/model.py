"""The default method's network, top to bottom. docs/method.md has its equations.

N boxes with D coordinates have K neighbours each. Boxes lie on the last axis of every activation, which keeps
each operator on contiguous memory.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

from d2r.geometry import Geometry
from d2r.pipeline.calibrate import bounded_logit
from d2r.rankers.net.neighbours import MAX_DETECTORS, Neighbours
from d2r.rankers.net.statistics import SCORE_RANGE, STATISTICS

IOU_KNOTS = (0.5, 0.7, 0.8, 0.9, 0.95)
"""The network gives a logit at each; those at other IoU thresholds are interpolated."""

_ALTERNATIVE = 0.2  # the most that a weaker box of an object scores over its own probability

EMBEDDING = 2
TRAITS = 4 + EMBEDDING  # of a detector: score slope, score offset, vote weight, box weight, embedding
RANKS = 3  # how many better boxes on the same object are counted
OWN_INPUTS = 3 + RANKS + EMBEDDING
PAIR_INPUTS, PAIR_WIDTH = 8 + EMBEDDING, 12
BOX_INPUTS, BOX_WIDTH = OWN_INPUTS + PAIR_WIDTH + 12, 32
MESSAGES = 8
SCORE_INPUTS, SCORE_WIDTH = 12 + MESSAGES, 24


class Boxes(NamedTuple):
    """What the network reads of each box.

    Attributes:
        coordinates: (N, D).
        scores: (N,) probabilities.
        labels, source: (N,).
        voters: (S, N) 1 for a detector that was run on the box's image and has its class.
        class_evidence: (N,) the detectors' mean top score for that class on that image.
        candidate: (N,) false for a box that is never output. ``None`` is all true.
    """

    coordinates: Tensor
    scores: Tensor
    labels: Tensor
    source: Tensor
    voters: Tensor
    class_evidence: Tensor
    candidate: Tensor | None


class Fused(NamedTuple):
    """(N, D) boxes, their (len(IOU_KNOTS), N) logits, (N,) votes, and (N,) top IoU with a better box."""

    boxes: Tensor
    logits: Tensor
    votes: Tensor
    duplicate_iou: Tensor


class Linear(nn.Linear):
    """(inputs, N) -> (outputs, N)."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias.unsqueeze(1), self.weight, x)


def zeroed(layer: Linear) -> Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Correction(nn.Module):
    """One hidden layer over standardised inputs, which starts by putting out 0.

    While ``measuring``, a call sets the standardisation from its input.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.hidden, self.output = Linear(inputs, width), zeroed(Linear(width, outputs))
        self.register_buffer("mean", torch.zeros(inputs, 1))
        self.register_buffer("scale", torch.ones(inputs, 1))
        self.measuring = False

    def forward(self, blocks: list[Tensor]) -> Tensor:
        x = torch.cat(blocks)
        if self.measuring:
            spread, self.mean = torch.std_mean(x, 1, correction=0, keepdim=True)
            self.scale = 1 / torch.where(spread > 0, spread + 0.05, 1)
        # Past four standard deviations, the fit images cannot have shown what an input means.
        x = x.sub_(self.mean).mul_(self.scale).clamp_(-4, 4)
        return self.output(silu(self.hidden(x), inplace=True))


class Adapter(nn.Module):
    """What only labels can teach about S detectors and their scenes. At first it changes nothing."""

    def __init__(
        self, detectors: int, classes: int, coordinates: int, scene: int, features: int, width: int
    ) -> None:
        super().__init__()
        self.traits = nn.Parameter(torch.zeros(TRAITS, detectors))
        self.coordinate_weights = nn.Parameter(torch.zeros(coordinates, detectors))
        self.bias = nn.Parameter(torch.zeros(coordinates, detectors))
        self.common_bias = nn.Parameter(torch.zeros(coordinates, 1))
        self.class_offsets = nn.Parameter(torch.zeros(classes))
        self.feature_weights = nn.Parameter(torch.zeros(1, features))
        self.feature_shifts = nn.Parameter(torch.zeros(coordinates, features))
        inputs = BOX_INPUTS + 3 * coordinates + 2 * detectors + scene + features
        self.box = Correction(inputs, width, 3 * coordinates + MESSAGES)
        self.score = Correction(SCORE_INPUTS + coordinates + features, width // 2 + 1, len(IOU_KNOTS) + 1)

    def shifts(self, features: Tensor) -> Tensor:
        """(F, N) -> (D, N) offsets. The features are standardised as the box layer's last inputs."""
        mean, scale = self.box.mean[-len(features) :], self.box.scale[-len(features) :]
        return (0.01 * self.feature_shifts @ ((features - mean) * scale).clamp(-4, 4)).clamp(-0.25, 0.25)


class Network(nn.Module):
    """Weighted boxes fusion as a differentiable rule, and small layers that correct it.

    No weight belongs to a detector, a class or a coordinate, so it takes any of them, in any order.
    """

    def __init__(self) -> None:
        super().__init__()
        self.traits = nn.Linear(len(STATISTICS), TRAITS, bias=False)
        self.pair = Linear(PAIR_INPUTS, PAIR_WIDTH)
        self.pair_own = Linear(OWN_INPUTS, PAIR_WIDTH)
        self.pair_output = zeroed(Linear(PAIR_WIDTH, 2))
        self.box = Linear(BOX_INPUTS, BOX_WIDTH)
        self.box_output = zeroed(Linear(BOX_WIDTH, 2 + MESSAGES))
        self.score = Linear(SCORE_INPUTS, SCORE_WIDTH)
        self.score_output = zeroed(Linear(SCORE_WIDTH, len(IOU_KNOTS) + 1))
        self.calibration = nn.Parameter(torch.tensor([0.0, 0.0, 0.7]))
        self.calibration_by_range = nn.Parameter(torch.zeros(3, len(SCORE_RANGE)))
        self.rule = nn.Parameter(torch.tensor([0.55, 0.53, 0.6, -2.5, 0.0, 0.7, 2.2, 0.0]))
        self.levels = nn.Parameter(4.35 - 6.7 * torch.tensor(IOU_KNOTS)[:, None])
        nn.init.zeros_(self.traits.weight[: TRAITS - EMBEDDING])

    def forward(
        self,
        boxes: Boxes,
        neighbours: Neighbours,
        statistics: Tensor,
        geometry: Geometry,
        outward: Tensor,
        adapter: Adapter | None,
        scene: Tensor,
        features: Tensor,
    ) -> Fused:
        """Refine and score every box.

        Args:
            statistics: (len(STATISTICS), S).
            outward: (D, 1) the geometry's.
            scene, features: (.., N) inputs of the adapter.
        """
        vote_iou, box_iou, power, rival_weight, robustness, duplicate_iou, penalty, slope = self.rule.unbind()
        mask, found, source = neighbours.mask, neighbours.found, boxes.source
        (slots, size), device = mask.shape, mask.device

        # 1. A detector's traits follow from its statistics, and adjust its scores and boxes.
        traits = self.traits.weight @ statistics  # (TRAITS, S)
        detectors = traits.shape[1]
        coordinates = boxes.coordinates.T.contiguous()  # (D, N)
        if adapter is not None:
            traits = traits + widened(adapter.traits, detectors)
            bias = 0.1 * (widened(adapter.bias, detectors) + adapter.common_bias)
            bias = bias.index_select(1, source)
            bias = bias + adapter.shifts(features) if len(features) else bias
            coordinates = geometry.decode(bias.T, coordinates.T).T.contiguous()
        own_traits = traits.index_select(1, source)
        score_slope, score_offset, vote_weight, box_weight, *embedding = own_traits.unbind()
        logit = bounded_logit(boxes.scores) * (0.3 * score_slope).exp() + score_offset
        score, vote_weight, small_logit = logit.sigmoid(), vote_weight.exp(), logit / 4
        voters = (traits[2].exp() @ boxes.voters).maximum(vote_weight)
        strength = power * (score + 1e-4).log() + box_weight
        sent = torch.stack([boxes.scores, small_logit, score, vote_weight, strength, *embedding])
        their_input, their_logit, their_score, their_vote_weight, their_strength, *their_embedding = (
            neighbours.gather(sent).unbind()
        )

        # 2. One layer, shared by all slots, reads each pair. All of these are (K, N).
        offsets, iou = neighbours.compare(coordinates)
        their_source = neighbours.gather(source)
        same_class = (neighbours.gather(boxes.labels) == boxes.labels) * found
        other_class, other_detector = found - same_class, (their_source != source).type_as(mask)
        earlier = neighbours.rows < torch.arange(size, device=device)
        better = ((their_input > boxes.scores) | ((their_input == boxes.scores) & earlier)) * same_class
        support = iou * their_score
        same_support = support * same_class
        larger = (outward.T @ offsets.flatten(1)).view(slots, size).clamp(-2, 2)
        pair = [
            iou,
            their_logit,
            support,
            same_support,
            same_class,
            other_detector,
            better,
            larger,
            *their_embedding,
        ]
        places = torch.arange(RANKS, device=device).unsqueeze(1)
        rank = ((better * iou.round()).sum(0) - places).clamp(0, 1)
        company = (voters / vote_weight).clamp(max=MAX_DETECTORS).log()
        own = torch.cat([torch.stack([small_logit, score, company]), rank, own_traits[-EMBEDDING:]])
        hidden = self.pair(torch.stack(pair).flatten(1)).view(PAIR_WIDTH, slots, size)
        hidden = hidden.add_(self.pair_own(own).unsqueeze(1)).relu_()
        vote_change, weight_change = self.pair_output(hidden.flatten(1)).view(2, slots, size).unbind()

        # 3. The other detectors vote. One that looked and found nothing votes 0.
        share = pad((their_vote_weight * mask / voters)[:-1], (0, 0, 0, 1))  # the last slot is no voter
        ballots = share * other_detector * their_score * (12 * (iou - vote_iou) + vote_change).sigmoid()
        vote = (score * vote_weight / voters + (ballots * same_class).sum(0)).clamp(max=1)
        rival_vote, vote_logit = (ballots * other_class).sum(0), bounded_logit(vote)
        small_vote_logit = vote_logit / 4

        # 4. The (D, N) weighted mean of the box and its neighbours, and their spread. Its own weight is 1.
        distance = offsets.abs()
        weight = their_strength - (strength + 1) + iou + rival_weight * other_class + weight_change
        weight = weight.addcmul(distance, -4 * robustness)
        if adapter is not None:
            by_coordinate = widened(adapter.coordinate_weights, detectors).index_select(1, source)
            weight = weight.add_(neighbours.gather(by_coordinate)).sub_(by_coordinate.unsqueeze(1))
        weight = weight.clamp(max=20).exp_() * ((12 * (iou - box_iou)).sigmoid() * mask)
        total = weight.sum(1) + 1
        mean, spread = (weight * offsets).sum(1) / total, (weight * distance).sum(1) / total

        # 5. A layer for each box sends messages to the scoring, and moves an object's weaker boxes apart.
        rival = [support[-1], iou[-1], their_logit[-1] * found[-1], rival_vote]
        votes = [
            small_vote_logit,
            vote,
            boxes.class_evidence,
            total.mean(0).clamp(max=2 * MAX_DETECTORS).log(),
        ]
        disagreement = torch.stack(
            [mean.abs().mean(0), (mean * outward).mean(0), spread.mean(0), spread.amax(0)]
        )
        inputs = torch.cat(
            [own, (hidden * share).sum(1), torch.stack([*rival, *votes]), (10 * disagreement).clamp(-3, 3)]
        )
        gain, growth, messages = self.box_output(silu(self.box(inputs), inplace=True)).split([1, 1, MESSAGES])
        move = mean + rank[0] * (gain * mean + growth * (0.1 * outward))
        if adapter is not None:
            known = torch.arange(adapter.traits.shape[1], device=device).unsqueeze(1)
            by_detector = mask.new_zeros(detectors, size).scatter_add_(0, their_source, same_support)
            specific = [by_detector[: len(known)], (source == known).type_as(mask), scene, features]
            out = adapter.box([inputs, mean, spread, offsets[:, -1] * rival[0], *specific])
            own_gain, by_spread, shift, own_messages = out.split([len(mean)] * 3 + [MESSAGES])
            move = move + own_gain * mean + by_spread * spread + 0.1 * shift
            messages = messages + own_messages
        move = move + outward * (-0.45 - move * outward).relu()  # no box turns inside out
        refined = geometry.decode(move.T, coordinates.T)

        # 6. A box that has landed on a better one is a duplicate. Scoring cannot move the boxes in training.
        offsets, iou = neighbours.compare(refined.T.detach() if self.training else refined.T)
        covered = iou * (better if boxes.candidate is None else better * neighbours.gather(boxes.candidate))
        top, squared = covered.amax(0), covered.square()
        their_vote, their_top = neighbours.gather(torch.stack([vote, top])).unbind()
        # A soft choice of the neighbour that covers it, so that rounding cannot make scores jump.
        attention = squared.square() * their_score
        attention = (attention / attention.amax(0).clamp_min(1e-12)).square().square()
        attention = attention / attention.sum(0).clamp_min(1e-9)
        attended = (attention * torch.stack([covered, their_logit, their_vote, their_top])).sum(1)
        apart = (attention * offsets.abs()).sum(1)
        overlap = (
            torch.stack([covered, covered * squared, iou.square() * same_class]) * (their_score * share)
        ).sum(1)
        rest = torch.stack([top, (4 * apart.amax(0)).clamp(max=4), small_vote_logit, vote, small_logit])
        inputs = torch.cat([attended, overlap, rest, messages])
        out = self.score_output(silu(self.score(inputs), inplace=True))
        confidence = (vote_logit + messages[0]) * (1 + 0.3 * slope)
        # A duplicate loses all its confidence before the penalty, or a copy of a sure box would stay likely.
        duplicate = (12 * (attended[0] - duplicate_iou)).sigmoid()
        confidence = confidence - duplicate * (confidence.relu() + penalty)
        if adapter is not None:
            out = out + adapter.score([inputs, apart, features])
            confidence = confidence + adapter.feature_weights @ features if len(features) else confidence
        return Fused(refined, out[:-1] + (out[-1] + confidence) + self.levels, vote, top)

    def probability(
        self, ranking: Tensor, own: Tensor, score_range: Tensor, class_offset: Tensor | float
    ) -> Tensor:
        """(N,) scores: the probability at the lowest IoU threshold, in the order that suits mAP.

        Args:
            ranking: the mean probability over all thresholds, which a rising curve maps.
            own: the box's own probability at the lowest. It holds an object's weaker boxes down, which can
                be right only at a threshold that the first one misses.
            score_range: shapes the curve. It cannot change the order, so it may be an absolute figure.
        """
        low, high, offset = (self.calibration + self.calibration_by_range @ score_range).unbind()
        logit = bounded_logit(ranking)
        mapped = (low.exp() * logit + high.exp() * softplus(logit) + offset + class_offset).sigmoid()
        return mapped.minimum(own + _ALTERNATIVE * (mapped / _ALTERNATIVE).tanh())


def widened(table: Tensor, columns: int) -> Tensor:
    """(..., columns), with zeros for the detectors or classes that the fit did not have."""
    return table if table.shape[-1] == columns else pad(table, (0, columns - table.shape[-1]))
