"""The laws of features that only repeat something: a history's frames, and the last action."""

import itertools

import numpy as np

from torchnorm.diagnosis.reference import Log, Reference, Results, about
from torchnorm.diagnosis.sensors import clipping_limit
from torchnorm.report import Subject, listing, passed, unchecked

ROUNDING = 0.02  # as a share of the values' spread in the reference
LEAST_STEPS = 5
_EVERY_STEP = "Or does the log lack some of the policy's steps?"


def check_history(reference: Reference, log: Log) -> Results:
    """Each older frame must be the next newer one of the step before."""
    if not reference.history or len(firsts := log.firsts()[:200]) < LEAST_STEPS:
        return
    older, newer = map(np.array, zip(*reference.history.items(), strict=True))
    x = log.observations

    def broken(order: np.ndarray) -> np.ndarray:
        gaps = x[firsts + 1][:, order[older]] - x[firsts][:, order[newer]]
        return older[_mostly(np.abs(gaps) > ROUNDING * reference.spread[older])]

    if not (columns := broken(np.arange(x.shape[1]))).size:
        yield passed(Subject.LAWS, "The history's frames move on by one at each step.")
        return
    fitting = {
        tuple(order): name for name, order in _layouts(reference).items() if not broken(order).size
    }
    if len(fitting) != 1:
        log.doubtful.update(range(x.shape[1]))
        message = (
            f"The history does not move on by one frame in {reference.text(columns)}. {_EVERY_STEP}"
        )
        yield reference.features.finding("inconsistent", message, columns.tolist())
        return
    ((order, name),) = fitting.items()
    sources = np.argsort(order)
    moved = np.flatnonzero(sources != np.arange(len(order)))
    x[:] = x[:, order]
    message = f"The history is laid out {name}, which is not training's order."
    yield reference.features.finding("permuted", message, moved.tolist(), sources[moved].tolist())


def _layouts(reference: Reference) -> dict[str, np.ndarray]:
    """Gives each usual layout of a history, as the log's column for each of training's."""
    columns = reference.features.columns
    roots = [i for i in range(len(columns)) if i not in reference.history]
    frames = [reference.with_older_frames(root) for root in roots]
    stacked = [
        (root, age, i)
        for root, own in zip(roots, frames, strict=True)
        for age, i in enumerate(own)
        if own[1:]
    ]
    first_of_term = {columns[root].term: root for root in reversed(roots)}
    places, layouts = sorted(i for *_, i in stacked), {}
    for grouping, first in itertools.product(("frame", "term"), ("newest", "oldest")):
        is_by_term, sign = grouping == "term", 1 if first == "newest" else -1
        ranked = sorted(
            (first_of_term[columns[root].term] * is_by_term, sign * age, root, i)
            for root, age, i in stacked
        )
        order = np.arange(len(columns))
        order[[i for *_, i in ranked]] = places
        layouts[f"{grouping} by {grouping}, the {first} first"] = order
    return layouts


def check_last_actions(reference: Reference, log: Log, trusts_actions: bool) -> Results:
    """Unless it `trusts_actions`, the slip may be in those, and no repair is named."""
    columns = np.array([*reference.last_actions], int)
    if not log.is_sound(columns) or len(firsts := log.firsts()) < LEAST_STEPS:
        return
    limit = clipping_limit(reference, log.observations)
    given = log.actions[firsts][:, [*reference.last_actions.values()]].clip(-limit, limit)
    seen, slack = log.observations[firsts + 1][:, columns], ROUNDING * reference.spread[columns]
    if not (is_off := _mostly(np.abs(seen - given) > slack)).any():
        if (given.std(0) > slack).any():
            yield passed(Subject.LAWS, "The last action is fed back as it was given.")
        else:
            yield unchecked(Subject.LAWS, "the last action, since the actions hardly change.")
        return
    others, given, seen, slack = columns[is_off], given[:, is_off], seen[:, is_off], slack[is_off]
    text = reference.text(others)
    if trusts_actions and (given.std(0) > slack).all():
        matches = ~_mostly(np.abs(seen[:200, :, None] - given[:200, None]) > slack[:, None])
        if (matches.sum(0) == 1).all() and (matches.sum(1) == 1).all():
            message = f"The last action is fed back in another order, in {text}."
            yield reference.finding("permuted", message, others, others[matches.argmax(1)])
            return
        if not np.ptp(seen, axis=0).any():
            message = f"The last action is not fed back: {text} is stuck."
            yield reference.finding("dead_sensor", message, others)
            return
        if (line := _lines(given, seen)) is not None:
            factors, offsets = line
            times = listing([*dict.fromkeys(map(about, factors))])
            how = f"{times} times its value{', with an offset' if offsets.any() else ''}"
            message = f"The last action is fed back as {how}, in {text}. Give it as it was."
            yield reference.changed_units(message, others, factors, offsets)
            return
    message = f"The last action in {text} is not the action of the row before. {_EVERY_STEP}"
    yield reference.finding("inconsistent", message, others)


def _lines(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Gives the factor and the offset that turn each column of x into that of y, if they all do."""
    is_free = ((np.abs(x) < np.abs(x).max()) & (np.abs(y) < np.abs(y).max())).all(1)  # not clipped
    if is_free.sum() < LEAST_STEPS:
        return None
    x, y = x[is_free], y[is_free]
    factors = ((x - x.mean(0)) * y).mean(0) / x.var(0).clip(1e-30)
    offsets, slack = y.mean(0) - factors * x.mean(0), ROUNDING * y.std(0)
    if not slack.all() or (np.abs(x * factors + offsets - y) > slack).mean(0).max() > 0.1:
        return None
    offsets[np.abs(offsets) <= np.minimum(slack, 0.01)] = 0
    return np.where(np.abs(factors - 1) < ROUNDING, 1, factors), offsets


def _mostly(flags: np.ndarray) -> np.ndarray:
    return np.asarray(flags.mean(0) > 0.5)
