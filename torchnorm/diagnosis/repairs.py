"""Searches for the few slips that make a log fit a step model best."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchnorm.diagnosis.explanations import cheapest_assignment
from torchnorm.diagnosis.misfit import Misfit, Repair
from torchnorm.diagnosis.moments import Moments
from torchnorm.features import Features

MOST_SLIPS = 3
LONGEST_ORDER = 32  # a longer term, such as a height scan, is not searched for another order
RESTARTS = 4  # from random orders, once the present one is known to be wrong
# What a slip must gain, in the misfit's units, by how easily another gait would fake it.
COST_OF_A_MOVE, COST_OF_A_SIGN, COST_OF_AN_OFFSET, COST_OF_A_SCALE = 0.05, 1.5, 2.5, 3.5
COST_OF_A_RARE_SLIP = 2.0  # on top, such as for one feature's scale or one term's order
LEAST_FURTHER_GAIN, LEAST_FURTHER_SHARE = 4.0, 0.5  # the second of the excess that is left
NEARLY_AS_GOOD = 0.5  # below the best gain
RATE_IS_LIKELIER = 0.6  # the share of the best gain from which another rate is the explanation
_FACTORS = np.geomspace(1.8, 1000, 100)
_GAINS, _RATES = np.concatenate([_FACTORS, 1 / _FACTORS]), np.geomspace(1 / 20, 20, 100)
_SHIFTS = np.concatenate([np.geomspace(0.5, 1000, 150), -np.geomspace(0.5, 1000, 150)])  # spreads
_LEAST_SLOPE, _LEAST_EFFECT = 0.01, 0.05


class Anatomy(NamedTuple):
    """Indices of inputs. A column of `joints` is one joint, and so is that of `motors`."""

    terms: list[np.ndarray]
    joints: np.ndarray  # a row for each term that has them all
    motors: np.ndarray  # one row, in the order of `joints`


def anatomy_of(model: Moments, inputs: np.ndarray, features: Features) -> Anatomy:
    """Finds terms and joints: by their names, or else by what each action moves."""
    terms: dict[str, dict[str, int]] = defaultdict(dict)
    for i in inputs[inputs < model.features]:
        feature = features.columns[i]
        terms[feature.frame][feature.part or str(i)] = i
    motors = inputs[inputs >= model.features]
    named = {features.actions[i - model.features]: i for i in motors} if features.actions else {}
    with_joints = [parts for parts in terms.values() if len(parts.keys() & named.keys()) > 1]
    shared = [name for name in named if all(name in parts for parts in with_joints)]
    groups = [np.array([*parts.values()]) for parts in terms.values()]
    if with_joints and len(shared) > 1:
        joints = np.array([[parts[name] for name in shared] for parts in with_joints])
        return Anatomy(groups, joints, np.array([[named[name] for name in shared]]))
    joints = _joints_by_effect(model, inputs)
    return Anatomy(groups + list(joints), joints, motors[None])


def _joints_by_effect(model: Moments, inputs: np.ndarray) -> np.ndarray:
    """An action changes its joint's speed most, and that speed its position."""
    slopes, _ = model.regression(inputs)
    causes, taken = np.arange(len(slopes), len(inputs)), set[int]()
    rows: list[np.ndarray] = []
    shares = slopes**2 / ((slopes**2).sum(1, keepdims=True) + _LEAST_SLOPE**2)
    while len(causes) and len(rows) < 2:
        effects = shares[:, causes]
        effects[list(taken)] = 0
        causes = effects.argmax(0)
        if len(set(causes)) < len(causes) or effects.max(0).min() < _LEAST_EFFECT:
            break
        taken.update(causes)
        rows.append(inputs[causes])
    return np.array(rows, int).reshape(len(rows), len(inputs) - len(slopes))


class Outcome(NamedTuple):
    repair: Repair
    gain: float  # 0 if nothing helps enough
    rival: Repair | None  # another that fits nearly as well


def best_repair(misfit: Misfit, anatomy: Anatomy, spread: np.ndarray, least: float) -> Outcome:
    """Greedy: each round adds the slip that helps most, while one helps by at least `least`.

    Another rate mimics many slips. If it may be the first, it is the whole outcome.
    """
    outcome = Outcome(misfit.base, 0.0, None)
    for _ in range(MOST_SLIPS):
        before = misfit(misfit.base)
        tried = {
            _fingerprint(one): (one, cost) for one, cost in _candidates(misfit, anatomy, spread)
        }
        tried.pop(_fingerprint(misfit.base), None)
        gains = [(before - _with_moves(misfit, one) - cost, one) for one, cost in tried.values()]
        (gain, repair), (next_gain, rival) = sorted(gains, key=lambda pair: -pair[0])[:2]
        at_other_rate = misfit.best_of(misfit.base.at_rate, _RATES)
        rate_gain = before - misfit(at_other_rate) - COST_OF_A_SCALE
        if rate_gain > max(least, RATE_IS_LIKELIER * gain):
            return outcome if outcome.gain else Outcome(at_other_rate, rate_gain, None)
        if gain < least:
            break
        is_close = next_gain > gain - NEARLY_AS_GOOD
        outcome = Outcome(repair, outcome.gain + gain, rival if is_close else outcome.rival)
        misfit = misfit.around(repair)
        least = max(LEAST_FURTHER_GAIN, LEAST_FURTHER_SHARE * misfit.excess(repair))
    return outcome


def _fingerprint(repair: Repair) -> bytes:
    return np.concatenate([repair.sources, repair.gains, repair.shifts]).tobytes()


def _with_moves(misfit: Misfit, repair: Repair) -> float:
    return misfit(repair) + COST_OF_A_MOVE * np.count_nonzero(repair.sources != misfit.base.sources)


def _candidates(
    misfit: Misfit, anatomy: Anatomy, spread: np.ndarray
) -> Iterator[tuple[Repair, float]]:
    """Each with its cost. Where two are the same, the later one counts."""
    base, (terms, joints, _) = misfit.base, anatomy
    narrow = _without_scans(misfit, anatomy)
    parts = [*narrow.features[:, None], *joints.T]
    wholes = [*terms, misfit.features, misfit.actions]
    for inputs in [*parts, *misfit.actions[:, None], *wholes]:
        yield base.scaled(inputs, -1), COST_OF_A_SIGN
    for groups, extra in (parts, COST_OF_A_RARE_SLIP), (wholes, 0):
        for inputs in filter(len, groups):
            scaled = misfit.best_of(functools.partial(base.scaled, inputs), _GAINS)
            yield scaled, COST_OF_A_SCALE + extra
    for feature in narrow.features[:, None]:
        shifts = _SHIFTS * spread[feature]
        yield misfit.best_of(functools.partial(base.shifted, feature), shifts), COST_OF_AN_OFFSET
    yield from _other_orders(narrow, anatomy)


def _without_scans(misfit: Misfit, anatomy: Anatomy) -> Misfit:
    """A long term without joints is tried only as a whole, or the search would be slow."""
    long_terms = (term for term in anatomy.terms if len(term) > LONGEST_ORDER)
    scans = [i for term in long_terms if not np.isin(term, anatomy.joints).any() for i in term]
    if not scans or not anatomy.joints.size:  # unnamed features all form one term
        return misfit
    return misfit.only(np.setdiff1d(misfit.inputs, scans)).around(misfit.base)


def _other_orders(misfit: Misfit, anatomy: Anatomy) -> Iterator[tuple[Repair, float]]:
    terms, joints, motors = anatomy
    for term in terms:
        if 1 < len(term) <= LONGEST_ORDER:
            places = np.arange(len(term))
            turned = misfit.base.moved(term[None], np.roll(places, -1))  # as xyzw for wxyz
            for moved in [turned, *_orders(misfit, term[None], np.roll(places, 1), restarts=0)]:
                yield moved, COST_OF_A_RARE_SLIP
    both = np.vstack([joints, motors])
    for slots in [joints, motors, both] if len(joints) else [motors]:
        if 1 < slots.shape[1] <= LONGEST_ORDER:
            guess = _order_joint_by_joint(misfit, slots, both)
            for moved in _orders(misfit, slots, guess, RESTARTS):
                yield moved, COST_OF_A_RARE_SLIP * (slots is both)


def _order_joint_by_joint(misfit: Misfit, slots: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """A start for a whole other order, from which swaps alone would get stuck."""
    count = slots.shape[1]
    costs = np.zeros((count, count))
    for joint in range(count) if len(joints) > 1 else ():
        alone = misfit.only(np.sort(joints[:, joint]))
        for other in range(count):
            costs[joint, other] = alone(
                misfit.base.moved(slots, _swapped(np.arange(count), joint, other))
            )
    return cheapest_assignment(costs)


def _swapped(order: np.ndarray, one: int, other: int) -> np.ndarray:
    order = order.copy()
    order[[one, other]] = order[[other, one]]
    return order


def _orders(misfit: Misfit, slots: np.ndarray, guess: np.ndarray, restarts: int) -> list[Repair]:
    """The two best orders that are met while swapping for as long as that helps."""
    present, costs = np.arange(len(guess)), dict[tuple[int, ...], float]()

    def cost(order: np.ndarray) -> float:
        if (key := tuple(order.tolist())) not in costs:
            costs[key] = _with_moves(misfit, misfit.base.moved(slots, order))
        return costs[key]

    def descend(order: np.ndarray) -> None:
        start = None
        while order is not start:
            start = order
            for pair in itertools.combinations(range(len(order)), 2):
                order = min(order, _swapped(order, *pair), key=cost)

    descend(present)
    descend(guess)
    if min(costs.values()) < cost(present):
        random = np.random.default_rng(0)
        for _ in range(restarts):
            descend(random.permutation(present))
    best = sorted(costs, key=costs.__getitem__)[:2]
    return [misfit.base.moved(slots, np.array(order)) for order in best]
