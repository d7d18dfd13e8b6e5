"""Reads one run folder again and again, and each time only the files that have changed."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from xla_callbacks.merge.gather import RankHistory, RankReader, StoredRank
from xla_callbacks.merge.liveness import SignOfLife
from xla_callbacks.schema.live import LivePhase, RankHeartbeat
from xla_callbacks.storage.reader import RankFolder, RunFolder

# A summary is a hundred times the size of a heartbeat, so those of a large job are read again in turns.
_SUMMARIES_PER_SECOND, _SUMMARIES_PER_REFRESH = 8, 32
_LONGEST_PATIENCE_SECONDS = 60.0

RankKey = tuple[int, int]  # the attempt and the rank


@dataclass(frozen=True)
class _Sighting:
    """When the latest update of a rank was first seen, and when it was last known not to have come yet."""

    updated_at: float | None
    first_seen: float
    last_absent: float | None


class FollowingReader(RankReader):
    """For `merge_folders`, once for each refresh. A file that cannot be read keeps its last readable content."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        super().__init__(clock)
        self._ranks: dict[RankKey, tuple[float, StoredRank]] = {}  # with the time of reading
        self._beats: dict[RankKey, tuple[str, RankHeartbeat]] = {}  # with the file's version
        self._sightings: dict[RankKey, _Sighting] = {}
        self._troubled: set[RankKey] = set()  # whose summaries have news that must not wait
        self._last_look: float | None = None
        self._clock_error = 0.0  # by how much clocks have been seen to overstate an age
        self._patience = self._listed_at = 0.0

    def histories(self, folder: RunFolder) -> list[RankHistory]:
        """Without the window records, which are large, and a moment ahead of the summaries at most."""
        self._problems, self.tops, self._listed_at = {}, {}, self.clock()
        histories = [[replace(files, records=()) for files in each] for each in super().histories(folder)]
        self.tops = {replace(files, records=()): top for files, top in self.tops.items()}
        latest = [history[-1] for history in histories]
        self._patience = min((len(latest) - 1) / _SUMMARIES_PER_SECOND, _LONGEST_PATIENCE_SECONDS)
        self._read_changed_heartbeats(latest)
        # A job that begins or ends does so on all ranks.
        standings = {(top.started_at, top.status) for top in self.tops.values()}
        known = (self._ranks[_key(files)][1].summary for files in self.tops if _key(files) in self._ranks)
        if standings != {(top.started_at, top.status) for top in known}:
            self._troubled |= set(self._ranks)
        return histories

    def ranks(self, folders: Sequence[RankFolder]) -> Iterator[StoredRank]:
        now = self.clock()
        for rank in super().ranks(self._due(folders, now)):
            self._ranks[_key(rank.folder)] = now, rank
            self._troubled.discard(_key(rank.folder))
        return (self._ranks[_key(files)][1].at(files) for files in folders if _key(files) in self._ranks)

    def time_of_heartbeats(self) -> float:
        return self._listed_at

    def heartbeats(self, folders: Sequence[RankFolder]) -> list[RankHeartbeat | Exception | None]:
        unread = [files for files in folders if _key(files) not in self._beats]
        fresh = dict(zip(unread, super().heartbeats(unread), strict=True))
        return [fresh[files] if files in fresh else self._beats[_key(files)][1] for files in folders]

    def signs_of_life(self, ranks: Sequence[StoredRank], now: float) -> list[SignOfLife]:
        """What has been seen to change, or not to, bounds an age whatever the clocks say."""
        signs, before, self._last_look = super().signs_of_life(ranks, now), self._last_look, now
        sightings = [
            self._sighting(_key(rank.folder), sign, before, now) for rank, sign in zip(ranks, signs, strict=True)
        ]
        return [
            replace(sign, age_seconds=self._age(sign, seen, now)) for sign, seen in zip(signs, sightings, strict=True)
        ]

    def _read_changed_heartbeats(self, folders: Sequence[RankFolder]) -> None:
        known = {key: version for key, (version, _) in self._beats.items()}
        changed = [each for each in folders if each.heartbeat_version not in (None, known.get(_key(each)))]
        for files, beat in zip(changed, super().heartbeats(changed), strict=True):
            if isinstance(beat, RankHeartbeat):
                _, last = self._beats.get(_key(files), (None, None))
                self._beats[_key(files)] = files.heartbeat_version or "", beat
                if _is_stalled(beat) != _is_stalled(last):
                    self._troubled.add(_key(files))

    def _due(self, folders: Sequence[RankFolder], now: float) -> list[RankFolder]:
        urgent, waiting = [], {}
        for files in folders:
            read_at, rank = self._ranks.get(_key(files), (now, None))
            if rank is None or files in self.tops:
                urgent.append(files)
            elif rank.folder.summary_version != files.summary_version:
                if _key(files) in self._troubled:
                    urgent.append(files)
                elif abs(now - read_at) >= self._patience:
                    waiting[files] = read_at
        return urgent + sorted(waiting, key=waiting.__getitem__)[:_SUMMARIES_PER_REFRESH]

    def _sighting(self, key: RankKey, sign: SignOfLife, last_look: float | None, now: float) -> _Sighting:
        seen = self._sightings.get(key)
        if seen is None or seen.updated_at != sign.updated_at:
            # Only a heartbeat is read as soon as it comes.
            is_new = seen is not None and sign.heartbeat is not None and sign.heartbeat.updated_at == sign.updated_at
            seen = self._sightings[key] = _Sighting(sign.updated_at, self.clock(), last_look if is_new else None)
            if seen.last_absent is not None and sign.age_seconds is not None:
                self._clock_error = max(self._clock_error, sign.age_seconds - (now - seen.last_absent))
        return seen

    def _age(self, sign: SignOfLife, seen: _Sighting, now: float) -> float | None:
        least, age = max(now - seen.first_seen, 0.0), sign.age_seconds
        if seen.last_absent is not None:
            return max(least, min(age or 0.0, now - seen.last_absent))
        if age is None:
            return least if least > sign.limit_seconds else None
        return max(least, age - self._clock_error)


def _key(files: RankFolder) -> RankKey:
    return files.attempt, files.rank


def _is_stalled(beat: RankHeartbeat | None) -> bool:
    return bool(beat and beat.progress and beat.progress.phase is LivePhase.STALLED)
