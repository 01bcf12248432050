"""The state of one track of a stream, and the schedule of its queries and identity checks."""

import math
from collections import deque
from dataclasses import dataclass, field, replace

from gaitcli.api.thumbnail_selection import ThumbnailSelector
from gaitcli.events.records import generate_ref
from gaitcli.perception.results import Track
from gaitcli.recognition.decision import QUERY_WINDOW_SECONDS, EnrolledPerson
from gaitcli.recognition.identity_switch import SCREENING_DISTANCE, SwitchDetector, Window, list_windows
from gaitcli.recognition.window_cache import WindowCache
from gaitcli.walk import FPS

# The new walking after which a named track is verified. A new walk and the gap before it always last longer.
VERIFICATION_INTERVAL_SECONDS = 1.1
# An open track is split this long after a switch. Any sooner, its last window may still show both people.
SWITCH_DELAY_SECONDS = 1.6
# An unnamed track is segmented without a pause for this long. See `benchmarks/walk_duration.py`.
SUFFICIENT_WALKING_SECONDS = 2.2


@dataclass(kw_only=True, eq=False)
class LiveTrackState:
    """One person's part of a tracker's track.

    Attributes:
        track: The latest snapshot, with the stream's track number.
        window_cache: The embeddings of the track's recent windows.
        thumbnails: The candidates for the event's thumbnail.
        erasure_count: `EventStore.get_erasure_count` when the tracker's track began.
        switch_time: When this person replaced another one in the tracker's track, in seconds.
        ref: The reference of the track's event.
        zones: The zones that the track has entered.
        person: The person whose name the track holds.
        has_event: Whether an event has been written for the track.
        has_ended: Whether the tracker has finished the track, or another person has replaced this one.
        is_outscored: Whether the track's event has no name because a simultaneous track has it.
        has_pending_switch: Whether the walker has changed too recently for the track to be split.
        last_usable_track: The latest snapshot that had a walk, if any did. A person who stops has none later.
    """

    track: Track
    window_cache: WindowCache
    thumbnails: ThumbnailSelector
    erasure_count: int | None
    switch_time: float = -math.inf
    ref: str = field(default_factory=generate_ref)
    zones: set[str] = field(default_factory=set)
    person: EnrolledPerson | None = None
    has_event: bool = False
    has_ended: bool = False
    is_outscored: bool = False
    has_pending_switch: bool = False
    last_usable_track: Track = field(init=False)
    _queried_from: float | None = None  # the start of the first walk that was queried
    _queried_until: float = -math.inf  # the end of the last one
    _max_walking_seconds: float = 0.0  # of any snapshot
    _is_idle: bool = False  # whether the last query found no new walking
    _verified_windows: deque[Window] = field(default_factory=lambda: deque(maxlen=SCREENING_DISTANCE))

    def __post_init__(self) -> None:
        self.last_usable_track = self.track

    def set_track(self, track: Track) -> None:
        """Make `track` the latest snapshot, with this state's track number."""
        self.track = replace(track, number=self.track.number)
        if track.walks:
            self.last_usable_track = self.track
        self._max_walking_seconds = max(self._max_walking_seconds, track.walking_seconds)

    @property
    def needs_more_walking(self) -> bool:
        """Whether the person walks, and further gait cycles may still give them a name or locate a switch."""
        is_short = 0 < self._max_walking_seconds < SUFFICIENT_WALKING_SECONDS
        return self.has_pending_switch or (is_short and not self.person)

    @property
    def is_query_due(self) -> bool:
        """An unnamed track is queried while its walking grows, once more after that, and when it ends."""
        if self.person or not self.track.walks:
            return False
        return self.has_ended or self._is_growing or not self._is_idle

    def record_query(self) -> float:
        """Record a query of the current snapshot, and return its `Probe.queried_seconds`."""
        if self.has_ended:
            return 0.0
        track, is_growing = self.track, self._is_growing
        self._queried_until, self._is_idle = max(self._walk_end, self._queried_until), not is_growing
        if self._queried_from is None:
            self._queried_from = track.walk_starts[0]
        is_repeated = is_growing or self._walk_end - self._queried_from > QUERY_WINDOW_SECONDS
        return track.end - (self._queried_from or track.start) if is_repeated else 0.0

    def assign_person(self, person: EnrolledPerson | None) -> None:
        """Set `person`. Later walking is verified against the end of the current snapshot."""
        self.person = person
        self._verified_windows.clear()
        self._verified_windows.extend(list_windows(self.track))

    def find_switches(self, detector: SwitchDetector) -> list[float]:
        """Return the times at which the track must be split now, and set `has_pending_switch`."""
        is_due = self.has_ended or self.is_query_due or self.has_pending_switch
        switches = detector.find_switches(self.track) if is_due or self._fails_verification(detector) else []
        end = math.inf if self.has_ended else self.track.end
        final_switches = [switch for switch in switches if end - switch >= SWITCH_DELAY_SECONDS]
        self.has_pending_switch = len(final_switches) < len(switches)
        return final_switches

    def create_sibling(self, part: Track, number: int) -> LiveTrackState:
        """Return a state with the track number `number` for `part`, which shows another person."""
        return LiveTrackState(
            track=replace(part, number=number),
            window_cache=self.window_cache,
            thumbnails=self.thumbnails.copy_for_part(part),
            erasure_count=self.erasure_count,
        )

    def restrict_to(self, part: Track) -> None:
        """Discard what was collected outside `part`, the part of the track that shows this person."""
        self.set_track(part)
        self.thumbnails, self.zones = self.thumbnails.copy_for_part(part), set()
        self.assign_person(self.person)

    def _fails_verification(self, detector: SwitchDetector) -> bool:
        """Embed a named track's window, if one is due, and return whether it differs from earlier ones."""
        earlier = list(self._verified_windows)
        if not self.person or not self.track.walks:
            return False
        if self._walk_end < earlier[-1].end + VERIFICATION_INTERVAL_SECONDS:
            return False
        self._verified_windows.append(latest := list_windows(self.track)[-1])
        embeddings = detector.embed([latest, *earlier])
        return detector.may_differ(embeddings[0], embeddings[1:])

    @property
    def _walk_end(self) -> float:
        return self.track.walk_starts[-1] + self.track.walks[-1].seconds

    @property
    def _is_growing(self) -> bool:
        return self._walk_end > self._queried_until + 1.5 / FPS
