"""Track faces from frame to frame. Tracking takes a few milliseconds a frame, and a search takes tens."""

from collections import deque
from itertools import count

from emospike.preprocessing.faces.detection import (
    LARGE_SCALES,
    SMALL_SCALES,
    Face,
    is_distinct,
    refine_faces,
    search_faces,
)
from emospike.preprocessing.faces.geometry import ImagePyramid

# The log odds that a tracked face must exceed. A new face needs more.
TRACKING_THRESHOLD = 0.5
# A new face takes the ID of a lost track within this distance, in edge lengths of the new face.
MAX_MATCH_DISTANCE = 1.5
MAX_LOST_TRACKS = 32
# The seconds between two searches for new faces at each range of scales.
SEARCH_INTERVALS = {LARGE_SCALES: 0.5, SMALL_SCALES: 2.0}


class Tracker:
    """Assigns track IDs to faces, starting at 1. It matches faces by position only, and does no face recognition."""

    def __init__(self) -> None:
        self._tracks: dict[int, Face] = {}
        self._lost_tracks: deque[tuple[int, Face]] = deque(maxlen=MAX_LOST_TRACKS)
        self._unused_ids = count(1)
        self._last_search_periods = dict.fromkeys(SEARCH_INTERVALS, -1.0)

    def get_due_searches(self, time: float) -> tuple[range, ...]:
        """Return the ranges of scales whose search is due at `time` seconds, and record them as searched."""
        due = []
        for scales, interval in SEARCH_INTERVALS.items():
            period = time // interval
            if period > self._last_search_periods[scales]:
                self._last_search_periods[scales] = period
                due.append(scales)
        return tuple(due)

    def track_faces(self, pyramid: ImagePyramid, searches: tuple[range, ...] = ()) -> dict[int, Face]:
        """Advance to the frame in `pyramid`, and return its faces by track ID.

        `searches` holds the ranges of scales at which to search for new faces. A lost track, or a frame without
        tracks, adds a search.
        """
        for face in self._update_tracks(pyramid):
            is_large = face.square.size > max(pyramid.shape) / 10
            searches += (LARGE_SCALES if is_large else SMALL_SCALES,)
        if not self._tracks:
            searches = (LARGE_SCALES, *searches)
        for scales in dict.fromkeys(searches):
            new_faces = search_faces(pyramid, scales, list(self._tracks.values()))
            for face in sorted(new_faces, key=lambda face: face.square.centre.real):
                self._tracks[self._assign_id(face)] = face
        return dict(sorted(self._tracks.items()))

    def _update_tracks(self, pyramid: ImagePyramid) -> list[Face]:
        """Move each track to its face in `pyramid`, and return the last known face of each track that is lost."""
        previous_tracks = self._tracks
        self._tracks = {}
        refined_faces = refine_faces(pyramid, refine_faces(pyramid, list(previous_tracks.values())))
        lost_faces = []
        for (track_id, previous_face), face in zip(previous_tracks.items(), refined_faces, strict=True):
            if face.log_odds > TRACKING_THRESHOLD and is_distinct(face, self._tracks.values()):
                self._tracks[track_id] = face
            else:
                self._lost_tracks.appendleft((track_id, previous_face))
                lost_faces.append(previous_face)
        return lost_faces

    def _assign_id(self, face: Face) -> int:
        distances = [
            abs(lost_face.square.centre - face.square.centre) / face.square.size for _, lost_face in self._lost_tracks
        ]
        if not distances or min(distances) > MAX_MATCH_DISTANCE:
            return next(self._unused_ids)
        nearest = distances.index(min(distances))
        track_id, _ = self._lost_tracks[nearest]
        del self._lost_tracks[nearest]
        return track_id
