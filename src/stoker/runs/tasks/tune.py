"""`task=tune`: search for the fastest loader settings, and save them as a preset."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, Literal, NamedTuple

from omegaconf import DictConfig

from stoker.core.console import log, say
from stoker.core.errors import UserError
from stoker.core.paths import absolute, reason, write_text
from stoker.core.spawning import pickled_size
from stoker.loading.settings import LoaderRequest, Room, Settings, resolve
from stoker.reports.files import write_left_out
from stoker.reports.summary import say_data
from stoker.runs.build import describe, make_datamodule, make_trial_runner, takes_workers
from stoker.runs.config.search_path import all_options
from stoker.runs.diagnosis.trials import TIE, at_least, clearly_faster, interleaved
from stoker.runs.folder import refuse_inside_own_data
from stoker.training.plain_data import Data
from stoker.training.trainer import quiet_lightning

# One trial cannot rank two choices whose throughputs are within this fraction of each other.
CLOSE = 0.12
CLOSE_TRIALS = 3
WORKERS = (1, 2, 4, 8, 16, 32, 64)
PREFETCH = (1, 2, 4)

Engine = Literal["threads", "processes"]

FORMAT_VERSION = 1
TRIALS_IN_BUDGET = 60
# The fraction of the time budget for the search. The rest is for confirming its result.
SEARCH_SHARE = 0.65
_MARK = "# Written by task=tune"


class Choice(NamedTuple):
    """The loader settings that tuning varies."""

    engine: Engine
    num_workers: int
    prefetch_factor: int
    pin_memory: bool

    def cost(self) -> tuple[bool, int, int, bool]:
        return (self.engine == "processes" and self.num_workers > 0, *self[1:])

    def __str__(self) -> str:
        workers = f"{self.engine} x {self.num_workers}, prefetch factor {self.prefetch_factor}"
        return (workers if self.num_workers else "no workers") + ", pinned" * self.pin_memory


@dataclass
class Search:
    """A search for the cheapest `Choice` that is about as fast as the fastest, in few trials."""

    # Runs one short trial, and returns samples per second.
    measure: Callable[[Choice], float]
    allowed: Callable[[Choice], bool]
    # The throughput of the model alone, which no loader can exceed.
    ceiling: float
    deadline: float
    rates: dict[Choice, list[float]] = field(default_factory=dict)

    def run(self, engines: Sequence[Engine], can_pin: bool) -> Choice:
        self._try(Choice(engines[0], 0, 2, can_pin))
        for engine in engines:
            self._climb(engine, can_pin)
        if can_pin:
            self._try(self.best()._replace(pin_memory=False))
        best = self.best()
        for prefetch in PREFETCH if best.num_workers else ():
            self._try(best._replace(prefetch_factor=prefetch))
        while (close := self._close_calls()) and time.monotonic() < self.deadline:
            self._try(min(close, key=lambda choice: len(self.rates[choice])), again=True)
        floor = (1 - TIE) * self.rate(self.best())
        return min((choice for choice in self.rates if self.rate(choice) >= floor), key=Choice.cost)

    def rate(self, choice: Choice) -> float:
        return mean(self.rates[choice])

    def best(self) -> Choice:
        return max(self.rates, key=self.rate)

    def _climb(self, engine: Engine, pin: bool) -> None:
        """Add workers while that helps. The second engine starts near the first engine's best."""
        start = self.best().num_workers // 2 if self.rates else 0
        record, stalled = 0.0, 0
        for workers in (count for count in WORKERS if count >= start):
            choice = Choice(engine, workers, 2, pin)
            if self.rates and self.rate(self.best()) >= (1 - TIE) * self.ceiling:
                return
            if self._try(choice):
                rate = self.rate(choice)
                stalled = 0 if rate > (1 + TIE) * record else stalled + 1
                if stalled == 2 or rate < (1 - CLOSE) * record:
                    return
                record = max(record, rate)

    def _close_calls(self) -> list[Choice]:
        ranked = sorted(self.rates, key=self.rate, reverse=True)
        near = [
            choice for choice in ranked if self.rate(choice) >= (1 - CLOSE) * self.rate(ranked[0])
        ]
        # Repeat the fastest few choices and the cheapest choice, which wins if it is as fast.
        close = dict.fromkeys([*near[:3], min(near, key=Choice.cost)])
        return [c for c in close if len(self.rates[c]) < CLOSE_TRIALS] if len(close) > 1 else []

    def _try(self, choice: Choice, again: bool = False) -> bool:
        in_time = not self.rates or time.monotonic() < self.deadline
        if (again or choice not in self.rates) and in_time and self.allowed(choice):
            self.rates.setdefault(choice, []).append(self.measure(choice))
        return choice in self.rates


def confirm(
    found: Choice, default: Choice, rates: Mapping[Choice, Sequence[float]]
) -> tuple[Choice, str]:
    """Choose between `found` and `default` from their interleaved trials, and give the reason."""
    if found == default:
        return default, "That is the default, which nothing beat."
    if clearly_faster(rates[found], rates[default]):
        gain = mean(rates[found]) / mean(rates[default]) - 1
        return (
            found,
            f"In alternating trials, it is {gain:.0%} faster than the default ({default}).",
        )
    if clearly_faster(rates[default], rates[found]):
        return default, f"That is the default, which beat the search's best ({found}) on a rerun."
    simpler = min(default, found, key=Choice.cost)
    return simpler, f"The default ({default}) and {found} tie in turns, so the simpler is kept."


@quiet_lightning()
def run_tune(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    """Search for the fastest loader settings, and save them as a loader preset.

    This is `task=tune`. The winner of the search is timed again against the default settings. The
    preset is written to `conf/loader/<task.name>.yaml` in the current folder.

    Args:
        cfg: The run's config. `task.seconds` is the approximate time limit.
        run_dir: The run folder, which gets a copy of the preset.

    Returns:
        The contents for `result.json`. The preset's path and the trials are under "tune".

    Example:
        >>> stoker.run("task=tune", "data=cifar")
        >>> stoker.run("data=cifar", "loader=tuned")
    """
    preset = absolute(f"conf/loader/{cfg.task.name}.yaml")
    refuse_inside_own_data("the current folder", preset.parent, cfg)
    # The new file would replace any other preset of the same name.
    others = [path for path in all_options()["loader"] if path.name == preset.name]
    if taken := next((path for path in others if _MARK.encode() not in path.read_bytes()), None):
        raise UserError(f"{taken} already is loader={cfg.task.name}. Choose another task.name.")

    if not takes_workers(cfg):
        raise UserError(
            f"There is nothing to tune, as loader settings do not reach {cfg.data._target_}. Give "
            "its constructor `num_workers`, and leave that out of its YAML file."
        )

    with closing(make_datamodule(cfg)) as data:
        write_left_out(data.splits.left_out, run_dir)
        say_data(describe(data, run_dir)["data"])
        runner, request = make_trial_runner(cfg, data), data.loaders.request
        started, seconds = time.monotonic(), cfg.task.seconds / TRIALS_IN_BUDGET
        batch, engines = runner.typical_batch(), _engines(data, request)
        default = _choice_of(data.loaders.settings, engines)
        # Warm up, because a model's first steps are slow.
        runner.model_alone(batch, seconds)
        estimate = runner.model_alone(batch, seconds).rate

        def measure(choice: Choice) -> float:
            data.use(_with(request, choice))
            rate = runner.together(seconds).rate
            say("trial", f"{rate:>11,.0f} samples/s  {choice}")
            return rate

        deadline = started + SEARCH_SHARE * cfg.task.seconds
        search = Search(measure, lambda choice: _fits(data, request, choice), estimate, deadline)
        found = search.run(engines, can_pin=data.context.host.accelerator == "cuda")

        # The best of many trials is partly luck, so the winner must win again in new trials.
        log.info("")
        rivals: dict[Any, Any] = {choice: partial(measure, choice) for choice in (default, found)}
        rivals["model"] = lambda: runner.model_alone(batch, seconds).rate
        rates = interleaved(rivals)
        chosen, outcome = confirm(found, default, rates)
        spent = time.monotonic() - started
        data.use(_with(request, chosen))

    rate, ceiling = mean(rates[chosen]), at_least(rates["model"], rates[chosen])
    costs_time = clearly_faster(rates["model"], rates[chosen]) and rate < (1 - 3 * TIE) * ceiling
    bottleneck = "loader" if costs_time else "model"
    text = _preset(chosen, data, f"{rate:,.0f} samples/s; the model alone does {ceiling:,.0f}")
    write_text(run_dir / preset.name, text)
    try:
        preset.parent.mkdir(parents=True, exist_ok=True)
        write_text(preset, text)
    except OSError as error:
        raise UserError(
            f"{preset} cannot be written: {reason(error)}. A copy is in {run_dir}."
        ) from error
    log.info("")
    say("model", f"{ceiling:,.0f} samples/s alone")
    say("chosen", f"{chosen}: {rate:,.0f} samples/s, found in {spent:.0f} s")
    say("", outcome)
    if costs_time:
        say("verdict", f"loading still costs {1 - rate / ceiling:.0%}; task=bench shows where")
    else:
        say("verdict", "the model is the bottleneck, as far as these trials can tell")
    say("saved", f"{preset}; use it with loader={cfg.task.name}")
    trials = [choice._asdict() | {"samples_per_s": rates} for choice, rates in search.rates.items()]
    return describe(data, run_dir) | {
        "tune": {
            "preset": str(preset),
            "samples_per_s": rate,
            "model_samples_per_s": ceiling,
            "bottleneck": bottleneck,
            "seconds": spent,
            "trials": trials,
            "turns": {str(rival): turns for rival, turns in rates.items()},
        }
    }


def _with(request: LoaderRequest, choice: Choice) -> LoaderRequest:
    return replace(request, **choice._asdict())


def _choice_of(settings: Settings, engines: list[Engine]) -> Choice:
    """Convert loader settings to a `Choice`.

    Without workers, the engine and the prefetch factor have no effect, so they get the values that
    the search uses.
    """
    engine = settings.engine if settings.num_workers else engines[0]
    return Choice(engine, settings.num_workers, settings.prefetch_factor or 2, settings.pin_memory)


def _engines(data: Data, request: LoaderRequest) -> list[Engine]:
    """Return the engines that do not change the results and that the given preset allows."""
    if request.engine != "auto" and not request.tuned_for:
        return [request.engine]
    return ["threads", "processes"] if data.loaders.workload.suits_threads else ["processes"]


def _fits(data: Data, request: LoaderRequest, choice: Choice) -> bool:
    settings = resolve(_with(request, choice), data.context.host, data.loaders.workload)
    if settings.start_method:
        # Each process costs start-up time and memory, so their number is limited by the cores.
        limit = request.prefer.max_processes
        if choice.num_workers > (8 * data.context.host.cores if limit is None else limit):
            return False
        if settings.start_method != "fork":
            try:
                pickled_size(data.loaders.fetchers)
            except UserError:
                return False
    room = Room(data.context.host, data.loaders.workload.batch_bytes, settings.start_method)
    return not choice.num_workers or not room.short_of(choice.num_workers, choice.prefetch_factor)


def _preset(choice: Choice, data: Data, figures: str) -> str:
    values: dict[str, Any] = choice._asdict()
    if data.loaders.settings.start_method:
        values["start_method"] = data.loaders.settings.start_method
    values["tuned_for"] = {"format_version": FORMAT_VERSION, "host": data.context.host.kind}
    name = " ".join(data.summary.name.split())
    return (
        f"{_MARK} for {name}, in batches of {data.loaders.request.batch_size}.\n"
        f"# On {data.context.host.kind}: {figures}.\n"
        "defaults: [auto]\n" + "".join(f"{k}: {json.dumps(v)}\n" for k, v in values.items())
    )
