"""The command line: arguments -> config -> task, and each expected error as one message."""

import os
import sys
import traceback
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from stoker.config.compose import CONF, compose, explained
from stoker.config.help import help_text
from stoker.config.overrides import first_job, quote_override
from stoker.console import log, log_to_console
from stoker.errors import UserError
from stoker.loading.main_guard import exit_if_unguarded
from stoker.tasks.run import claim_folder, run_task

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

    sweeping = bool(_SWEEP_FLAGS & set(arguments))
    arguments = [quote_override(argument, sweeping) for argument in arguments]
    statuses: list[int] = []

    @hydra.main(str(conf), "config", version_base="1.3")
    def job(cfg: DictConfig) -> None:
        statuses.append(_run_job(cfg))

    # argparse wants the overrides in one run, so a -m that stands among them goes first.
    arguments.sort(key=lambda argument: argument not in _SWEEP_FLAGS)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Makes Hydra raise its errors, not print them and exit.
    try:
        sys.argv[1:] = _with_sweep_folder(arguments, conf) if sweeping else arguments
        with explained(arguments, conf):
            job()
    except UserError as error:
        log.error(error)
        return 2
    except KeyboardInterrupt:
        log.warning("Stopped by Ctrl-C.")
        return 130
    return int(any(statuses)) if sweeping else max(statuses, default=0)


def _run_job(cfg: DictConfig) -> int:
    state = HydraConfig.get()
    in_sweep = state.mode == RunMode.MULTIRUN
    if in_sweep:
        log.info(f"\njob {state.job.num}: {' '.join(state.overrides.task)}")
    try:
        run_task(cfg, state.runtime.output_dir if in_sweep else None)
    except UserError as error:
        log.error(error)
        return 2
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _with_sweep_folder(arguments: list[str], conf: Path) -> list[str]:
    """Tell Hydra the folder that is to hold one folder a job."""
    overrides = [item for item in arguments if "=" in item and not item.startswith("-")]
    with explained(overrides, conf):
        cfg = compose(list(first_job(overrides)), conf)
        folder = claim_folder(cfg.run_dir, cfg)
    at = arguments.index(overrides[0]) if overrides else len(arguments)
    return [*arguments[:at], quote_override(f"hydra.sweep.dir={folder}", False), *arguments[at:]]
