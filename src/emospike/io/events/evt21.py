"""Read Prophesee's EVT 2.1, which faery does not support. A 64-bit word holds the events of up to 32 pixels of a row.

From its highest bit: the type (4 bits), the time's low bits (6), x (11), y (11), and a mask of the pixels from x (32).
"""

from collections.abc import Iterator

import numpy as np

from emospike.io.events.recording import Events
from emospike.io.events.records import CounterUnwrapper, read_records
from emospike.utils.threads import split_range

# Word types. 0 is an off event, so an event's type is its polarity.
ON_TYPE = 1
TIME_HIGH_TYPE = 8
TIME_HIGH_BITS = 28
BLOCK_WORDS = 2**16


def read_evt21_events(path: str, offset: int, upper_half_first: bool) -> Iterator[Events]:
    """Yield the events from byte `offset` of the file at `path`. Older cameras write each word `upper_half_first`."""
    unwrap = CounterUnwrapper(TIME_HIGH_BITS)
    last_time_high = -1  # events before the first TIME_HIGH word have no time, and are dropped
    for records in read_records(path, ("<u4", 2), offset):
        for span in split_range(len(records), BLOCK_WORDS):
            pixel_masks, words = records[span, ::-1].T if upper_half_first else records[span].T
            word_types = words >> 28
            is_time_high = word_types == TIME_HIGH_TYPE
            time_highs = np.append(last_time_high, unwrap(words[is_time_high] & (2**TIME_HIGH_BITS - 1)))
            last_time_high = time_highs[-1]
            time_high_by_word = time_highs[np.cumsum(is_time_high)]

            event_word_indices = np.flatnonzero((word_types <= ON_TYPE) & (time_high_by_word >= 0))
            mask_bits = np.unpackbits(pixel_masks[event_word_indices, None].view(np.uint8), axis=1, bitorder="little")
            mask_rows, x_offsets = np.nonzero(mask_bits)
            word_indices = event_word_indices[mask_rows]
            event_words = words[word_indices]
            yield Events(
                t=(time_high_by_word[word_indices] << 6) | ((event_words >> 22) & 63),
                x=((event_words >> 11) & 2047) + x_offsets,
                y=event_words & 2047,
                p=event_words >> 28,
            )
