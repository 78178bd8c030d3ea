"""Rank a sweep's jobs by their mean over seeds and folds. Differences within noise are ties."""

import math
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

# The minimum relative noise of a speed. One run cannot measure how the host drifts between runs.
SPEED_NOISE = 0.03
# Jobs that differ only in these keys are repeats of one setting, and are averaged.
REPEATS = ("seed", "data.fold")
_RESOLVED = ["engine", "num_workers", "prefetch_factor", "pin_memory", "persistent_workers"]
_RESOLVED += ["start_method", "batch_size", "drop_last", "timeout", "worker_init_fn"]


@dataclass
class Job:
    """A job of a sweep, with its result."""

    name: str
    overrides: list[str]
    result: dict[str, Any]

    @property
    def settings(self) -> dict[str, str]:
        return {key: value for key, _, value in (item.partition("=") for item in self.overrides)}

    @property
    def finished(self) -> bool:
        return self.result["status"] == "finished"

    def figure(self, name: str) -> float | None:
        if name == "metric":
            return self.result.get("monitor", {}).get("value")
        return self.result.get("speed", {}).get(name)

    def resolved(self) -> dict[str, Any]:
        loader = {name: self.result.get("loader", {}).get(name) for name in _RESOLVED}
        loader["cache"] = self.result.get("data", {}).get("cache")
        return loader if loader["num_workers"] else loader | {"engine": None}


@dataclass
class Entry:
    """The jobs that differ only in their seed or their fold."""

    settings: dict[str, str]
    jobs: list[Job]
    rank: int | None = None
    # The standard error of the metric or the speed that the entry is ranked by.
    error: float = 0.0
    same_as: "Entry | None" = None

    @property
    def finished(self) -> list[Job]:
        return [job for job in self.jobs if job.finished]

    def values(self, name: str) -> list[float]:
        return [value for job in self.finished if (value := job.figure(name)) is not None]

    def mean(self, name: str) -> float | None:
        return statistics.fmean(values) if (values := self.values(name)) else None

    def scores(self, prefix: str) -> dict[str, list[float]]:
        """Return the jobs' values for every metric whose name starts with `prefix`."""
        found: dict[str, list[float]] = {}
        for job in self.finished:
            for name, value in job.result.get("metrics", {}).items():
                if name.startswith(prefix) and value is not None:
                    found.setdefault(name, []).append(value)
        return found


class Difference(NamedTuple):
    """The mean difference between two settings' scores, paired by seed or by fold."""

    mean: float
    # Half the width of the 95% confidence interval.
    margin: float
    pairs: int


class Ranking:
    """A sweep's entries from best to worst. Entries that tie share a rank."""

    def __init__(self, jobs: list[Job], is_search: bool = False) -> None:
        self._jobs, self.is_search = jobs, is_search
        keys = dict.fromkeys(key for job in jobs for key in job.settings)
        self.swept = [key for key in keys if len({job.settings.get(key) for job in jobs}) > 1]
        self.keys = [key for key in self.swept if key.lstrip("+") not in REPEATS]
        groups: dict[tuple[str, ...], list[Job]] = {}
        for job in jobs:
            groups.setdefault(tuple(job.settings.get(k, "") for k in self.keys), []).append(job)
        entries = [
            Entry(dict(zip(self.keys, v, strict=True)), group) for v, group in groups.items()
        ]

        monitor: dict[str, Any] = next(
            (job.result["monitor"] for job in jobs if "monitor" in job.result), {}
        )
        self.metric: str = monitor.get("metric") or "metric"
        self.only_loader = bool(self.keys) and not is_search and all(map(is_loader_key, self.keys))
        alike = all(j.result.get("monitor", monitor).get("metric") == self.metric for j in jobs)
        scored = alike and any(entry.values("metric") for entry in entries)
        self.by = "metric" if scored and not self.only_loader else "samples_per_s"
        self.sign = -1 if self.by == "metric" and monitor["mode"] == "min" else 1

        ranked = [entry for entry in entries if entry.values(self.by)]
        if any(key.lstrip("+") == "data.fold" for key in self.swept):
            # Folds differ in difficulty, so a mean over some folds is not comparable to a mean over
            # all. Only the entries with the most results are ranked.
            most = max((len(entry.values(self.by)) for entry in ranked), default=0)
            ranked = [entry for entry in ranked if len(entry.values(self.by)) == most]
        if self.only_loader:
            first: dict[str, Entry] = {}
            for entry in ranked:
                original = first.setdefault(repr(entry.finished[0].resolved()), entry)
                entry.same_as = None if original is entry else original
        # Seeds and folds differ in difficulty, so entries are compared on those that all share.
        self.repeat_keys = [key for key in self.swept if key not in self.keys]
        self._shared = [
            repeat
            for repeat in (self._by_repeat(ranked[0]) if ranked and self.by == "metric" else ())
            if all(repeat in self._by_repeat(entry) for entry in ranked)
        ]
        self._estimate_errors(ranked)
        ranked.sort(
            key=lambda entry: (-self._score(entry), -self.sign * (entry.mean(self.by) or 0))
        )
        leader = None
        for place, entry in enumerate(ranked, 1):
            if leader is None or not self._ties(leader, entry):
                leader, entry.rank = entry, place
            entry.rank = leader.rank
        self.entries = ranked + [entry for entry in entries if entry.rank is None]

    def winners(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.rank == 1]

    def simplest(self) -> Entry:
        """Return the entry with the best mean score, or the simplest of the fastest entries."""
        if self.is_search or self.by == "metric":
            return self.entries[0]

        def cost(entry: Entry) -> tuple[Any, ...]:
            loader, place = entry.finished[0].resolved(), self._jobs.index(entry.jobs[0])
            sizes = [loader[name] or 0 for name in ("num_workers", "prefetch_factor", "pin_memory")]
            return (bool(loader["start_method"]), *sizes, place) if self.only_loader else (place,)

        return min(self.winners(), key=cost)

    def difference(self, entry: Entry, other: Entry) -> "Difference | None":
        """Return the difference paired by seed or fold, or None with fewer than two pairs."""
        if len(self._shared) < 2:
            return None
        from scipy.stats import t

        ours, theirs = self._by_repeat(entry), self._by_repeat(other)
        differences = [ours[repeat] - theirs[repeat] for repeat in self._shared]
        count = len(differences)
        margin = t.ppf(0.975, count - 1) * statistics.stdev(differences) / math.sqrt(count)
        return Difference(statistics.fmean(differences), float(margin), count)

    def _by_repeat(self, entry: Entry) -> dict[tuple[str | None, ...], float]:
        scores = ((job, job.figure("metric")) for job in entry.finished)
        return {
            tuple(map(job.settings.get, self.repeat_keys)): score
            for job, score in scores
            if score is not None
        }

    def _score(self, entry: Entry) -> float:
        if self._shared and self.repeat_keys:
            return self.sign * statistics.fmean(
                map(self._by_repeat(entry).__getitem__, self._shared)
            )
        # Jobs that resolved to the same settings are repeats of one measurement.
        return self.sign * statistics.fmean(self._repeats[id(entry.same_as or entry)])

    def _ties(self, leader: Entry, entry: Entry) -> bool:
        if paired := self.difference(leader, entry):
            return abs(paired.mean) <= paired.margin
        return self._score(leader) - self._score(entry) <= 2 * math.hypot(leader.error, entry.error)

    def _estimate_errors(self, entries: list[Entry]) -> None:
        self._repeats: dict[int, list[float]] = {}
        for entry in entries:
            self._repeats.setdefault(id(entry.same_as or entry), []).extend(entry.values(self.by))
        # Two or three repeats give a poor estimate, so the variance is pooled over the entries.
        by_speed = self.by != "metric"
        spreads = [
            statistics.variance(values) / (statistics.fmean(values) ** 2 if by_speed else 1)
            for values in self._repeats.values()
            if len(values) > 1
        ]
        pooled = math.sqrt(statistics.fmean(spreads)) if spreads else 0.0
        for entry in entries:
            values = self._repeats[id(entry.same_as or entry)]
            mean = statistics.fmean(values)
            if by_speed:
                spread = mean * max(pooled, entry.mean("noise") or 0, SPEED_NOISE)
            elif spreads or not self.metric.endswith(("accuracy", "f1")) or not 0 <= mean <= 1:
                spread = pooled
            else:
                # With one seed, the only known noise is the validation split's sampling error.
                scored = entry.finished[0].result["data"]["counts"]["val"] or 0
                # The Agresti-Coull estimate keeps the error above zero for a score of 9 out of 9.
                share = (mean * scored + 2) / (scored + 4)
                spread = math.sqrt(share * (1 - share) / max(1, scored))
            entry.error = spread / math.sqrt(len(values))


def is_loader_key(key: str) -> bool:
    """Return True if a config key affects only the speed of loading."""
    return key.lstrip("+").partition(".")[0] == "loader" or key == "data.cache"
