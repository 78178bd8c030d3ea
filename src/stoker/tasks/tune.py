"""`task=tune`: find the cheapest loader settings that are as fast as any, and write a preset."""

import json
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from omegaconf import DictConfig

from stoker.config.compose import CONF
from stoker.console import log, say
from stoker.diagnosis.comparison import TIE, at_least, clearly_faster, interleaved
from stoker.diagnosis.search import Choice, Engine, Search, confirm
from stoker.errors import UserError
from stoker.loading.pickling import pickled_size
from stoker.loading.settings import LoaderRequest, Room, Settings, resolve
from stoker.paths import absolute, reason, write_text
from stoker.reports.files import write_left_out
from stoker.reports.summary import say_data
from stoker.runs.folder import refuse_inside_own_data
from stoker.runs.parts import describe, make_datamodule, make_trial_runner, takes_workers
from stoker.training.plain_data import Data
from stoker.training.trainer import quiet_lightning

FORMAT_VERSION = 1
TRIALS_IN_BUDGET = 60
SEARCH_SHARE = 0.65  # Of the time. The rest is for confirming what it found.
_MARK = "# Written by task=tune"


@quiet_lightning()
def run_tune(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    """Search, confirm the winner against the default, and save it."""
    preset = absolute(f"conf/loader/{cfg.task.name}.yaml")
    refuse_inside_own_data("the current folder", preset.parent, cfg)
    shipped = CONF / "loader" / preset.name  # Hydra would find this one first.
    hidden = shipped.exists() and shipped != preset.resolve()
    if hidden or (preset.exists() and _MARK.encode() not in preset.read_bytes()):
        taken = shipped if hidden else preset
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
        runner.model_alone(batch, seconds)  # A model's first steps are slow, so none is counted.
        estimate = runner.model_alone(batch, seconds).rate

        def measure(choice: Choice) -> float:
            data.use(_with(request, choice))
            rate = runner.together(seconds).rate
            say("trial", f"{rate:>11,.0f} samples/s  {choice}")
            return rate

        deadline = started + SEARCH_SHARE * cfg.task.seconds
        search = Search(measure, lambda choice: _fits(data, request, choice), estimate, deadline)
        found = search.run(engines, can_pin=data.context.host.accelerator == "cuda")

        # The best of many trials is partly luck, so it has to win again, in trials of its own.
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
    """With no workers, the engine and prefetching mean nothing, and are as the search has them."""
    engine = settings.engine if settings.num_workers else engines[0]
    return Choice(engine, settings.num_workers, settings.prefetch_factor or 2, settings.pin_memory)


def _engines(data: Data, request: LoaderRequest) -> list[Engine]:
    """Those that leave the results as they are, and that the given preset allows."""
    if request.engine != "auto" and not request.tuned_for:
        return [request.engine]
    return ["threads", "processes"] if data.loaders.workload.suits_threads else ["processes"]


def _fits(data: Data, request: LoaderRequest, choice: Choice) -> bool:
    settings = resolve(_with(request, choice), data.context.host, data.loaders.workload)
    if settings.start_method:
        # Each process costs seconds and memory, so they stay within sight of the cores.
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
