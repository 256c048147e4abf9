"""Numba kernels that loop over raw events."""

import numpy as np
from numba import njit


@njit(nogil=True, cache=True)
def summarise_events(t: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[int, int, int, int, int, bool]:
    """Return the minimum and maximum of `t`, the minimum coordinate, the maxima of `x` and `y`, and if `t` is sorted.

    The three coordinate bounds start from 0.
    """
    min_time = max_time = np.int64(t[0])
    min_coordinate = max_x = max_y = np.int64(0)
    is_sorted = True
    for index in range(len(t)):
        time = np.int64(t[index])
        column = np.int64(x[index])
        row = np.int64(y[index])
        is_sorted &= bool(time >= max_time)
        min_time = min(min_time, time)
        max_time = max(max_time, time)
        min_coordinate = min(min_coordinate, column, row)
        max_x = max(max_x, column)
        max_y = max(max_y, row)
    return min_time, max_time, min_coordinate, max_x, max_y, is_sorted  # type: ignore[return-value]


@njit(nogil=True, cache=True)
def accumulate_events(
    frame: np.ndarray,
    columns: np.ndarray,
    rows: np.ndarray,
    t: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    p: np.ndarray,
    start_index: int,
    end_time: int,
) -> int:
    """Write the sorted events from `start_index` that precede `end_time` to `frame`: 255 for on, and 0 for off.

    `columns` and `rows` map the sensor's x and y to the frame's. Returns the index of the first event not written.
    """
    for index in range(start_index, len(t)):
        if np.int64(t[index]) >= end_time:
            return index
        frame[rows[np.uint32(y[index])], columns[np.uint32(x[index])]] = 255 * (p[index] > 0)
    return len(t)
