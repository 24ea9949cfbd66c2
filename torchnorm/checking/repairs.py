"""Searches for the few slips that make a log fit a step model best."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torchnorm.checking.explanations import cheapest_assignment
from torchnorm.checking.misfit import Misfit, Repair

MOST_SLIPS = 3
LONGEST_ORDER = 32  # a longer term, such as a height scan, is not searched for another order
COST_OF_A_MOVE = 0.05  # for each joint or feature that changes places
NOTICEABLE, CERTAIN_GAIN = 1.5, 3.5  # the first in multiples of training's squared error
LEAST_FURTHER_GAIN, LEAST_FURTHER_SHARE = 2.0, 0.5  # of the misfit that is left
NEARLY_AS_GOOD = 0.85  # of the best gain
_FACTORS = np.geomspace(1.8, 1000, 100)
_GAINS, _RATES = np.concatenate([_FACTORS, 1 / _FACTORS]), np.geomspace(1 / 20, 20, 100)
_SHIFTS = np.concatenate([np.geomspace(0.5, 1000, 150), -np.geomspace(0.5, 1000, 150)])  # spreads
_LEAST_SLOPE, _LEAST_EFFECT = 0.01, 0.05


class Anatomy(NamedTuple):
    """Indices of inputs. A column of `joints` is one joint, and so is that of `motors`."""

    terms: list[np.ndarray]
    joints: np.ndarray  # a row for each term that has them all
    motors: np.ndarray  # one row, in the order of `joints`


def anatomy_of(misfit: Misfit, features: Sequence[str], actions: Sequence[str]) -> Anatomy:
    """By the names where they show joints, and otherwise by what each action moves."""
    terms: dict[str, dict[str, int]] = defaultdict(dict)
    for i in misfit.features:
        term, slash, part = (features[i] or f"/{i}").partition("/")
        terms[term if slash else ""][part or term] = i
    motors = misfit.inputs[len(misfit.features) :]
    named = {actions[i - len(features)]: i for i in motors} if actions else {}
    with_joints = [parts for parts in terms.values() if len(parts.keys() & named.keys()) > 1]
    shared = [name for name in named if all(name in parts for parts in with_joints)]
    groups = [np.array([*parts.values()]) for parts in terms.values()]
    if with_joints and len(shared) > 1:
        joints = np.array([[parts[name] for name in shared] for parts in with_joints])
        return Anatomy(groups, joints, np.array([[named[name] for name in shared]]))
    joints = _joints_by_effect(misfit)
    return Anatomy(groups + list(joints), joints, motors[None])


def _joints_by_effect(misfit: Misfit) -> np.ndarray:
    """An action changes its joint's speed most, and that speed its position."""
    count = len(misfit.features)
    causes, taken = np.arange(count, len(misfit.inputs)), set[int]()
    rows: list[np.ndarray] = []
    shares = misfit.slopes**2 / ((misfit.slopes**2).sum(1, keepdims=True) + _LEAST_SLOPE**2)
    while len(causes) and len(rows) < 2:
        effects = shares[:, causes]
        effects[list(taken)] = 0
        causes = effects.argmax(0)
        if len(set(causes)) < len(causes) or effects.max(0).min() < _LEAST_EFFECT:
            break
        taken.update(causes)
        rows.append(misfit.features[causes])
    return np.array(rows, int).reshape(len(rows), len(misfit.inputs) - count)


class Outcome(NamedTuple):
    repair: Repair
    gain: float  # 0 if nothing helps enough
    rival: Repair | None  # another that fits nearly as well


def best_repair(misfit: Misfit, anatomy: Anatomy, spread: np.ndarray, least: float) -> Outcome:
    """Greedy: each round adds the slip that helps most, while one helps by at least `least`."""
    outcome = Outcome(misfit.base, 0.0, None)
    for _ in range(MOST_SLIPS):
        before = misfit(misfit.base)
        tried = {_key(repair): repair for repair in _candidates(misfit, anatomy, spread)}
        tried.pop(_key(misfit.base), None)
        gains = [(before - _priced(misfit, repair), repair) for repair in tried.values()]
        (gain, repair), (next_gain, rival) = sorted(gains, key=lambda pair: -pair[0])[:2]
        if gain < least or (gain < CERTAIN_GAIN and not _mends_something(misfit, repair)):
            break
        is_close = next_gain > NEARLY_AS_GOOD * gain
        outcome = Outcome(repair, outcome.gain + gain, rival if is_close else outcome.rival)
        misfit = misfit.around(repair)
        left = misfit(repair) - misfit.as_in_training
        least = max(LEAST_FURTHER_GAIN, LEAST_FURTHER_SHARE * left)
    return outcome


def _mends_something(misfit: Misfit, repair: Repair) -> bool:
    """A log that fits as well as training did needs no repair, though one may fit better still."""
    before, after = misfit.errors(misfit.base), misfit.errors(repair)
    return bool(((before > NOTICEABLE) & (after < 0.7 * before)).any())


def _key(repair: Repair) -> bytes:
    return np.concatenate([repair.sources, repair.gains, repair.shifts, [repair.rate]]).tobytes()


def _priced(misfit: Misfit, repair: Repair) -> float:
    return misfit(repair) + COST_OF_A_MOVE * np.count_nonzero(repair.sources != misfit.base.sources)


def _candidates(misfit: Misfit, anatomy: Anatomy, spread: np.ndarray) -> Iterator[Repair]:
    base, (terms, joints, motors) = misfit.base, anatomy
    actions = misfit.inputs[len(misfit.features) :]
    groups = [*terms, *joints.T, misfit.features]
    for inputs in [*misfit.inputs[:, None], *groups, actions]:
        yield base.scaled(inputs, -1)
    for inputs in filter(len, [*misfit.features[:, None], *groups]):
        yield misfit.best_of(functools.partial(base.scaled, inputs), _GAINS)
    for feature in misfit.features[:, None]:
        yield misfit.best_of(functools.partial(base.shifted, feature), _SHIFTS * spread[feature])
    yield misfit.best_of(base.at_rate, _RATES)
    both = np.vstack([joints, motors])
    for slots in [joints, motors, both] if len(joints) else [motors]:
        if 1 < slots.shape[1] <= LONGEST_ORDER:
            yield from _orders(misfit, slots, _order_joint_by_joint(misfit, slots, both))
    for term in terms:
        if 1 < len(term) <= LONGEST_ORDER:
            yield from _orders(misfit, term[None], np.roll(np.arange(len(term)), 1))
            yield base.moved(term[None], np.roll(np.arange(len(term)), -1))  # as xyzw for wxyz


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


def _orders(misfit: Misfit, slots: np.ndarray, guess: np.ndarray) -> Iterator[Repair]:
    """Swaps for as long as that helps, from the present order and from `guess`.

    Each end comes with its best neighbour, which may be a rival.
    """

    def cost(order: np.ndarray) -> float:
        return _priced(misfit, misfit.base.moved(slots, order))

    pairs = list(itertools.combinations(range(len(guess)), 2))
    for order in np.unique([np.arange(len(guess)), guess], axis=0):
        lowest, has_improved = cost(order), True
        while has_improved:
            has_improved, neighbours = False, []
            for pair in pairs:
                neighbours.append((found := cost(other := _swapped(order, *pair)), other))
                if found < lowest:
                    order, lowest, has_improved = other, found, True
        yield misfit.base.moved(slots, order)
        yield misfit.base.moved(slots, min(neighbours, key=lambda pair: pair[0])[1])
