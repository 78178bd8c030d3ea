"""`sweep=search`: Optuna chooses each trial of a sweep from the scores of the earlier trials.

Hydra's Optuna plugin needs Optuna 2, and loses its trials when it is killed. This search keeps its
state in the sweep's folder: `search.json` lists the trials, and each job's folder has its score.
"""

import json
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from annotated_types import Ge
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType

from stoker.core.annotations import check_value
from stoker.core.console import log, say
from stoker.core.errors import UserError, library
from stoker.core.paths import write_text
from stoker.reports.ranking import REPEATS, Ranking
from stoker.runs.config.overrides import every_job, key_of, on_top_of
from stoker.runs.folder import read_json
from stoker.runs.sweep import Sweep

FORMAT_VERSION = 1
# The number of random trials before the scores start to guide the search.
RANDOM_TRIALS = 5
# The number of attempts to sample settings that have not been tried.
MAX_DRAWS = 200
NO_TEST = "trainer.limit_test_batches=0"


class Search:
    """A hyperparameter search over those of the command's `overrides` that are ranges or lists."""

    def __init__(
        self, sweep: Sweep, overrides: list[str], params: Mapping[str, Any], seed: int
    ) -> None:
        self.optuna = library("optuna", "search")
        self.optuna.logging.set_verbosity(self.optuna.logging.ERROR)
        self.sweep, self.seed = sweep, seed
        typed = [item for item in overrides if not key_of(item).startswith("hydra")]
        parsed = OverridesParser.create().parse_overrides(
            on_top_of([f"{key}={value}" for key, value in params.items()], typed)
        )
        searched = [o for o in parsed if o.is_sweep_override() and o.key_or_group not in REPEATS]
        if not searched:
            raise UserError(
                'sweep=search needs a range to search, such as "optim.lr=interval(0.01,0.3)".'
            )
        self.space = {o.get_key_element(): self._distribution(o) for o in searched}
        self.ranges = sorted(str(o.input_line) for o in searched)
        self.fixed = [str(o.input_line) for o in parsed if o not in searched]

    def run(self, count: int, run_job: Callable[[list[str]], None]) -> None:
        """Run trials until there are `count`, or until every setting has been tried.

        `run_job` adds a job to the sweep and runs it, unless the job finished earlier.
        """
        check_value("hydra.sweeper.n_trials", count, Annotated[int, Ge(1)])
        trials, scores = self._earlier_trials(), list[float]()
        while len(scores) < max(count, len(trials)):
            if len(scores) == len(trials):
                if (trial := self._next(trials, scores)) is None:
                    say("search", f"all {len(trials)} settings have been tried")
                    break
                trials.append(trial)
                record = {"format_version": FORMAT_VERSION, "ranges": self.ranges, "trials": trials}
                write_text(self.sweep.folder / "search.json", json.dumps(record, indent=2))
            before, chosen = len(self.sweep.jobs()), trials[len(scores)]
            log.info(f"\ntrial {len(scores) + 1} of {max(count, len(trials))}")
            trial_overrides = [*(f"{key}={value}" for key, value in chosen.items()), NO_TEST]
            # A trial has one job for each seed and fold.
            for overrides in every_job(on_top_of(self.fixed, trial_overrides)):
                run_job(overrides)
            scores.append(self._score_since(before))

    def test_winner(self, limit_test_batches: float | None) -> None:
        """Score the best trial on the test split.

        The trials themselves skip the test split, so that it cannot influence the choice.
        """
        ranking = Ranking(self.sweep.jobs(), is_search=True)
        for job in ranking.entries[0].finished if ranking.winners() else ():
            has_test = job.result.get("data", {}).get("counts", {}).get("test") != 0
            is_tested = any(name.startswith("test") for name in job.result.get("metrics", ()))
            if has_test and not is_tested and "monitor" in job.result:
                log.info(f"\njob {job.name}: testing the winner")
                self.sweep.run_again(job, "limit_test_batches", limit_test_batches)

    def _distribution(self, override: Override) -> Any:
        kinds: Any = self.optuna.distributions
        sweep: Any = override.value()
        if not override.is_interval_sweep():
            if override.value_type == ValueType.GLOB_CHOICE_SWEEP:
                raise UserError(
                    f"A search takes no glob. List the options of {override.key_or_group}."
                )
            is_whole = override.is_range_sweep() and all(
                isinstance(end, int) for end in (sweep.start, sweep.stop, sweep.step)
            )
            if not is_whole or sweep.shuffle:
                return kinds.CategoricalDistribution([*override.sweep_string_iterator()])
            steps = range(sweep.start, sweep.stop, sweep.step)
            ends, is_log = (min(steps, default=1), max(steps, default=0)), "log" in sweep.tags
            options = {"step": abs(sweep.step), "log": is_log}
        else:
            ends, options = (sweep.start, sweep.end), {"log": "log" in sweep.tags}
        is_whole = all(isinstance(end, int) for end in ends)
        try:
            return (kinds.IntDistribution if is_whole else kinds.FloatDistribution)(
                *ends, **options
            )
        except ValueError as error:
            raise UserError(f"{override.input_line} cannot be searched: {error}") from error

    def _earlier_trials(self) -> list[dict[str, Any]]:
        record = read_json(self.sweep.folder / "search.json")
        if record.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise UserError(
                f"{self.sweep.folder} was made by a newer version. Upgrade Stoker to resume it."
            )
        if record and record["ranges"] != self.ranges:
            raise UserError(
                f"{self.sweep.folder} holds a search over {' '.join(record['ranges'])}. Pass the "
                "same ranges to resume that search, or choose another run_dir."
            )
        return record.get("trials", [])

    def _next(self, trials: list[dict[str, Any]], scores: list[float]) -> dict[str, Any] | None:
        """Choose the settings of the next trial, or return None if no new settings are found.

        The choice depends only on the seed and the scores so far, so a search that is killed and
        restarted runs the same trials.
        """
        optuna, seed = self.optuna, (self.seed * 100_003 + len(trials)) % 2**32
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        # A trial that failed counts as the worst, so that the search moves away from it.
        for trial, score in zip(trials, scores, strict=True):
            known = optuna.trial.create_trial(params=trial, distributions=self.space, value=score)
            study.add_trial(known)
        for draw in range(MAX_DRAWS):
            # The first suggestion has been tried already, so sample at random instead.
            if draw == 1:
                study.sampler = optuna.samplers.RandomSampler(seed)
            drawn = {k: self._rounded(k, v) for k, v in study.ask(self.space).params.items()}
            if drawn not in trials:
                return drawn
        return None

    def _rounded(self, key: str, value: Any) -> Any:
        """Round a float to four significant digits, which is enough and keeps commands readable."""
        if not isinstance(value, float):
            return value
        short, ends = float(f"{value:.4g}"), self.space[key]
        return short if ends.low <= short <= ends.high else value

    def _score_since(self, before: int) -> float:
        """Return a trial's mean score over its seeds and folds, signed so that higher is better."""
        jobs = self.sweep.jobs()[before:]
        ranking = Ranking(jobs, is_search=True)
        if any(job.finished and "monitor" in job.result for job in jobs) and ranking.by != "metric":
            if not any(job.result["monitor"]["metric"] for job in jobs if job.finished):
                raise UserError("A search needs a score to optimise. Set monitor.metric.")
            return -math.inf
        values = [value for job in jobs if (value := job.figure(ranking.by)) is not None]
        is_scored = values and all(job.finished for job in jobs)
        return ranking.sign * statistics.fmean(values) if is_scored else -math.inf
