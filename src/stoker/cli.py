"""The command line: arguments -> config -> task, and each expected error as one message."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from stoker.config.compose import CONF, compose, explained, own_conf
from stoker.config.help import help_text
from stoker.config.overrides import first_job, quote_override
from stoker.console import log, log_to_console
from stoker.errors import UserError
from stoker.loading.main_guard import exit_if_unguarded
from stoker.tasks.folder import claim_folder, holds_run
from stoker.tasks.run import exit_status, run_task

_SWEEP_FLAGS = {"-m", "--multirun"}


def main(conf: Path = CONF) -> int:
    """Returns the exit status: 0 finished, 2 a mistake in config or data, 1 anything else."""
    exit_if_unguarded()
    log_to_console()
    program, *arguments = sys.argv
    if {"-h", "--help"} & set(arguments):
        name = Path(program).name
        print(help_text(conf, f"python {name}" if name.endswith(".py") else Path(name).stem))
        return 0

    sys.path.append(os.getcwd())  # For the user's own modules, when Stoker is installed.
    sweeping = any(item in _SWEEP_FLAGS or item.startswith("sweep=") for item in arguments)
    arguments = [quote_override(item, sweeping) for item in arguments if item not in _SWEEP_FLAGS]
    try:
        return _sweep(arguments, conf) if sweeping else _single(arguments, conf)
    except UserError as error:
        log.error(error)
        return 2
    except KeyboardInterrupt:
        log.warning("Stopped by Ctrl-C.")
        return 130


def _single(arguments: list[str], conf: Path) -> int:
    statuses: list[int] = []  # None, if Hydra only prints the config.
    _hydra(lambda cfg: statuses.append(exit_status(lambda: run_task(cfg))), arguments, conf)
    return max(statuses, default=0)


def _sweep(arguments: list[str], conf: Path) -> int:
    from stoker.reports.sweep import report_sweep
    from stoker.tasks.sweep import Sweep

    overrides = [item for item in arguments if "=" in item and not item.startswith("-")]
    with explained(overrides, conf):
        first = compose(list(first_job(overrides)), conf)
    sweep = Sweep(claim_folder(first.run_dir, first, reuse=True))
    if holds_run(sweep.folder):
        raise UserError(
            f"{sweep.folder} already holds a run. Choose another run_dir for the sweep."
        )

    def add(cfg: DictConfig) -> None:
        state = HydraConfig.get()
        is_local = state.runtime.choices["hydra/launcher"] == "basic"
        sweep.add(cfg, state.job.num, list(state.overrides.task), run_now=not is_local)

    place = [quote_override(f"hydra.sweep.dir={sweep.folder}", False), "hydra.sweep.subdir=."]
    try:
        _hydra(add, ["-m", *_among_overrides(place, arguments)], conf)
        sweep.run_waiting()
    finally:
        if jobs := sweep.jobs():
            report_sweep(jobs, sweep.folder)
    return int(not all(job.finished for job in jobs))


def _hydra(job: Callable[[DictConfig], None], arguments: list[str], conf: Path) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Makes Hydra raise its errors, not print them and exit.
    sys.argv[1:] = _among_overrides(own_conf(arguments, conf), arguments)
    with explained(arguments, conf):
        hydra.main(str(conf), "config", version_base="1.3")(job)()


def _among_overrides(added: list[str], arguments: list[str]) -> list[str]:
    """argparse wants all the overrides in one run."""
    is_override = ["=" in item and not item.startswith("-") for item in arguments]
    at = is_override.index(True) if any(is_override) else len(arguments)
    return [*arguments[:at], *added, *arguments[at:]]
