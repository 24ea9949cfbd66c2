"""The linear assignment problem."""

import numpy as np


def cheapest_assignment(costs: np.ndarray) -> np.ndarray:
    """The column for each row, by shortest augmenting paths. SciPy is too large a dependency."""
    size = len(costs)
    row_of, column_of, prices = np.full(size, -1), np.full(size, -1), np.zeros(size)
    for new_row in range(size):
        distance, came_from = costs[new_row] - prices, np.full(size, new_row)
        settled = np.zeros(size, bool)
        while (row := row_of[column := int(np.where(settled, np.inf, distance).argmin())]) >= 0:
            settled[column] = True
            reduced = costs[row] - prices
            onwards = distance[column] + reduced - reduced[column]
            shorter = ~settled & (onwards < distance)
            distance[shorter], came_from[shorter] = onwards[shorter], row
        prices[settled] += distance[settled] - distance[column]
        while column >= 0:
            row = came_from[column]
            row_of[column], column_of[row], column = row, column, column_of[row]
    return column_of
