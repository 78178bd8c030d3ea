"""The command line: compose the config, run its task, and print expected errors as messages."""

import io
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from stoker import __version__
from stoker.core.console import COMMAND, as_command, log, log_to_console
from stoker.core.errors import UserError
from stoker.core.paths import write_text
from stoker.core.project import PROJECT_VARIABLE
from stoker.core.secrets import hidden
from stoker.core.spawning import exit_if_unguarded
from stoker.runs.config.compose import compose, explained
from stoker.runs.config.help import help_text
from stoker.runs.config.overrides import as_typed, first_job, quote_override
from stoker.runs.config.search_path import config_dir
from stoker.runs.folder import claimed, refuse_if_taken_from_sweep
from stoker.runs.resume import with_overrides_noted, with_saved_overrides
from stoker.runs.run import exit_status, import_libraries, run_task
from stoker.runs.starter.commands import COMMANDS, run_command

_SWEEP_FLAGS = {"-m", "--multirun"}


def main(conf: Path | None = None) -> int:
    """Run the command in `sys.argv`, and return the exit status.

    Args:
        conf: The project's `conf` folder, which `train.py` passes. With None, the engine looks for
            the project.

    Returns:
        0 on success, 2 for a mistake in the config or the data, 130 after Ctrl-C, and 1 for any
        other error.
    """
    exit_if_unguarded()
    log_to_console()
    program, *arguments = sys.argv
    command = f"python {as_command([program])}" if program.endswith(".py") else Path(program).stem
    os.environ[COMMAND] = command
    if conf is not None:
        os.environ[PROJECT_VARIABLE] = str(conf.parent)
    try:
        if arguments and arguments[0] in COMMANDS:
            run_command(arguments)
        elif "--version" in arguments:
            print(f"stoker {__version__}")
        elif {"-h", "--help"} & set(arguments):
            print(help_text("python train.py" if program.endswith(".py") else command))
        else:
            return _run(arguments)
        return 0
    except UserError as error:
        log.error(error)
        return 2
    except KeyboardInterrupt:
        log.warning("Stopped by Ctrl-C.")
        return 130


def _run(arguments: list[str]) -> int:
    # Let the installed command import the user's modules from the current folder.
    sys.path.append(os.getcwd())
    sweeping = any(item in _SWEEP_FLAGS or item.startswith("sweep=") for item in arguments)
    arguments = [quote_override(item, sweeping) for item in arguments if item not in _SWEEP_FLAGS]
    return _sweep(arguments) if sweeping else _single(arguments)


def _single(arguments: list[str]) -> int:
    typed = _overrides(arguments)
    overrides, configs = with_saved_overrides(typed), list[DictConfig]()
    flags = [item for item in arguments if item not in typed]
    with redirect_stdout(io.StringIO()) as printed:
        _hydra(configs.append, [*overrides, *flags])
    print(hidden(printed.getvalue()), end="")
    if not configs:
        # Hydra has handled a flag such as --cfg, so there is no task to run.
        return 0
    import_libraries()
    return exit_status(lambda: run_task(with_overrides_noted(configs[0], overrides)))


def _sweep(arguments: list[str]) -> int:
    overrides = _overrides(arguments)
    with explained(overrides):
        first = compose(list(first_job(overrides)))
    if first.resume not in (None, "auto"):
        raise UserError("To resume a sweep, run its command again with its run_dir.")
    with claimed(first.run_dir, first, refuse_if_taken_from_sweep) as folder:
        return _run_sweep(folder, first, arguments)


def _run_sweep(folder: Path, first: DictConfig, arguments: list[str]) -> int:
    from stoker.reports.sweep import report_sweep
    from stoker.runs.search import Search
    from stoker.runs.sweep import Sweep

    sweep, typed, settings = Sweep(folder), _overrides(arguments), HydraConfig.get()
    sweeper = settings.runtime.choices["hydra/sweeper"]
    is_local = settings.runtime.choices["hydra/launcher"] == "basic"
    if sweeper == "search" and not is_local:
        raise UserError("sweep=search runs its trials one by one. Leave out hydra/launcher.")

    if not is_local and (
        secret := next((override for override in typed if hidden(override) != override), None)
    ):
        raise UserError(
            f"{secret} contains a secret, and a launcher stores its jobs' commands. Put it in an "
            "environment variable, and write ${oc.env:NAME} in its place."
        )

    def add(cfg: DictConfig) -> float | None:
        state = HydraConfig.get()
        _hide_secrets_in(folder / "multirun.yaml")
        job_overrides: Any = OmegaConf.to_container(state.overrides.task)
        # Any sweeper but the grid may use each job's return value, so its jobs cannot be queued.
        run_now = not is_local or sweeper != "basic"
        return sweep.add(
            with_overrides_noted(cfg, job_overrides), state.job.num, job_overrides, run_now
        )

    def add_trial(job_overrides: list[str]) -> None:
        sweep.add(
            with_overrides_noted(compose(job_overrides), job_overrides),
            len(sweep.jobs()),
            job_overrides,
            True,
        )

    place = [quote_override(f"hydra.sweep.dir={folder}", False), "hydra.sweep.subdir=."]
    sweep.begin()
    try:
        with sweep.in_this_process() if is_local else nullcontext():
            if sweeper == "search":
                search = Search(sweep, typed, settings.sweeper.params or {}, first.seed)
                search.run(settings.sweeper.n_trials, add_trial)
                search.test_winner(first.trainer.limit_test_batches)
            else:
                _hydra(add, ["-m", *_among_overrides(place, arguments)])
                sweep.run_waiting()
    finally:
        _hide_secrets_in(folder / "multirun.yaml")
        if jobs := sweep.jobs():
            report_sweep(jobs, folder, [*map(as_typed, typed)], is_search=sweeper == "search")
    # A search is expected to try settings that fail, so it succeeds if any job finished.
    return int(not (any if sweeper == "search" else all)(job.finished for job in jobs))


def _hide_secrets_in(path: Path) -> None:
    """Mask the secrets in a file that Hydra has written."""
    with suppress(FileNotFoundError):
        if (text := path.read_text("utf-8")) != (clean := hidden(text)):
            write_text(path, clean)


def _hydra(job: Callable[[DictConfig], Any], arguments: list[str]) -> None:
    # Make Hydra raise its errors, instead of printing them and exiting.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    sys.argv[1:] = arguments
    with explained(arguments):
        hydra.main(config_dir(), "config", version_base="1.3")(job)()


def _among_overrides(added: list[str], arguments: list[str]) -> list[str]:
    """Insert `added` before the first override, because argparse needs overrides to be adjacent."""
    overrides = _overrides(arguments)
    at = arguments.index(overrides[0]) if overrides else len(arguments)
    return [*arguments[:at], *added, *arguments[at:]]


def _overrides(arguments: list[str]) -> list[str]:
    return [item for item in arguments if ("=" in item or item[:1] == "~") and item[:1] != "-"]
