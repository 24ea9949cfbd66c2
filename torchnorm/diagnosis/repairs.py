"""Searches for the few slips that make a log fit a step model best."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchnorm.diagnosis.assignment import cheapest_assignment
from torchnorm.diagnosis.misfit import Misfit, Repair
from torchnorm.diagnosis.moments import Moments
from torchnorm.features import Feature

MOST_SLIPS = 2
LONGEST_ORDER = 32  # a longer term, such as a height scan, is not searched for another order
MOST_LIMBS = 4
# What a slip must gain, in the misfit's units, by how easily another gait would fake it.
COST_OF_A_SIGN, COST_OF_AN_OFFSET, COST_OF_A_SCALE = 1.5, 2.5, 3.5
COST_OF_A_MOVE = 1.0  # for each joint or feature in an order that follows no usual rule
COST_OF_A_USUAL_ORDER = 2.0
COST_OF_A_RARE_SLIP = 2.0  # on top, such as for one feature's scale or one term's order
LEAST_FURTHER_GAIN, LEAST_FURTHER_SHARE = 4.0, 0.5  # the share is of the remaining excess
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
    usual_orders: list[np.ndarray]  # of the joints, as other simulators and robots have them


def anatomy_of(model: Moments, columns: list[Feature], actions: list[str]) -> Anatomy:
    """Finds terms and joints: by their names, or else by what each action moves."""
    terms: dict[str, dict[str, int]] = defaultdict(dict)
    inputs = np.arange(model.inputs)
    for i, feature in enumerate(columns):
        terms[feature.frame][feature.part or str(i)] = i
    motors = inputs[inputs >= model.features]
    named = dict(zip(actions, motors, strict=False))
    with_joints = [parts for parts in terms.values() if len(parts.keys() & named.keys()) > 1]
    shared = [name for name in named if all(name in parts for parts in with_joints)]
    groups = [np.array([*parts.values()]) for parts in terms.values()]
    if with_joints and len(shared) > 1:
        joints = np.array([[parts[name] for name in shared] for parts in with_joints])
        return Anatomy(
            groups, joints, np.array([[named[name] for name in shared]]), _usual_orders(shared)
        )
    joints = _joints_by_effect(model, inputs)
    return Anatomy(groups + list(joints), joints, motors[None], [])


def _usual_orders(names: list[str]) -> list[np.ndarray]:
    """Gives the joints with their limbs in every order, limb by limb and also depth by depth."""
    limbs: dict[str, dict[str, int]] = defaultdict(dict)
    for i, name in enumerate(names):
        limb, _, part = name.partition("_")
        limbs[limb][part] = i
    parts = max(limbs.values(), key=len)
    grid = np.array(
        [[own[part] for part in parts] for own in limbs.values() if own.keys() == parts.keys()]
    )
    places, orders = np.sort(grid.ravel()), []
    for rows in itertools.permutations(grid) if 1 < len(grid) <= MOST_LIMBS else ():
        for layout in np.ravel(rows), np.ravel(rows, "F"):
            orders.append(order := np.arange(len(names)))
            order[places] = layout
    return [*orders, *map(np.argsort, orders)]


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
    margin: float  # by which each of its slips was better than any other. Infinite without one


def best_repair(misfit: Misfit, anatomy: Anatomy, spread: np.ndarray, least: float) -> Outcome:
    """Greedy: each round adds the slip that helps most, while one helps by at least `least`.

    Another rate mimics many slips. If it may be the first, it is the whole outcome.
    """
    outcome = Outcome(misfit.base, math.inf)
    for _ in range(MOST_SLIPS):
        before, gains = misfit(misfit.base), dict[bytes, tuple[float, Repair]]()
        for one, cost in sorted(_candidates(misfit, anatomy, spread), key=lambda pair: pair[1]):
            if (key := _fingerprint(one)) not in gains:
                gains[key] = before - misfit(one) - cost, one
        gains.pop(_fingerprint(misfit.base), None)
        (gain, repair), (next_gain, _) = sorted(gains.values(), key=lambda pair: -pair[0])[:2]
        at_other_rate = misfit.best_of(misfit.base.at_rate, _RATES)
        if before - misfit(at_other_rate) - COST_OF_A_SCALE > max(least, RATE_IS_LIKELIER * gain):
            return Outcome(at_other_rate, 0.0) if outcome.margin == math.inf else outcome
        if gain < least:
            break
        outcome = Outcome(repair, min(outcome.margin, gain - next_gain))
        misfit = misfit.around(repair)
        least = max(LEAST_FURTHER_GAIN, LEAST_FURTHER_SHARE * misfit.excess(repair))
    return outcome


def _fingerprint(repair: Repair) -> bytes:
    return np.concatenate([repair.sources, repair.gains, repair.shifts]).tobytes()


def _candidates(
    misfit: Misfit, anatomy: Anatomy, spread: np.ndarray
) -> Iterator[tuple[Repair, float]]:
    """Yields each with its cost."""
    base, (terms, joints, *_) = misfit.base, anatomy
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
    terms, joints, motors, usual_orders = anatomy
    for term in terms:
        if 1 < len(term) <= LONGEST_ORDER:
            for moved, cost in _orders(misfit, term[None], np.roll(np.arange(len(term)), 1)):
                yield moved, cost + COST_OF_A_RARE_SLIP
    both = np.vstack([joints, motors])
    for slots in [joints, motors, both] if len(joints) else [motors]:
        if 1 < slots.shape[1] <= LONGEST_ORDER:
            yield from _orders(misfit, slots, _order_joint_by_joint(misfit, slots, both))
            yield from ((misfit.base.moved(slots, o), COST_OF_A_USUAL_ORDER) for o in usual_orders)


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


def _orders(misfit: Misfit, slots: np.ndarray, guess: np.ndarray) -> list[tuple[Repair, float]]:
    """Gives the best orders that are met while swapping for as long as that helps, with costs."""
    present, totals = np.arange(len(guess)), dict[tuple[int, ...], float]()

    def with_cost(order: np.ndarray) -> tuple[Repair, float]:
        return misfit.base.moved(slots, order), COST_OF_A_MOVE * np.count_nonzero(order != present)

    def total(order: np.ndarray) -> float:
        if (key := tuple(order.tolist())) not in totals:
            repair, cost = with_cost(order)
            totals[key] = misfit(repair) + cost
        return totals[key]

    for order in present, guess:
        start = None
        while order is not start:
            start = order
            for pair in itertools.combinations(range(len(guess)), 2):
                order = min(order, _swapped(order, *pair), key=total)
    return [with_cost(np.array(order)) for order in sorted(totals, key=totals.__getitem__)[:3]]
