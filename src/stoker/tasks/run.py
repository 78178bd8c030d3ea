"""What every task gets: a run folder with its config, log and `result.json`."""

import traceback
from collections.abc import Callable
from typing import Any

from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf

from stoker.config.check import check_config
from stoker.config.plain import escaped
from stoker.console import log, log_to_console, log_to_file
from stoker.errors import UserError
from stoker.tasks.folder import claim_folder, save_result


def run_task(cfg: DictConfig, run_dir: str | None = None) -> dict[str, Any]:
    """Run `cfg.task` and return its result. A sweep gives each job a `run_dir` of its own."""
    log_to_console()
    if not run_dir:  # A job's mistake belongs in its folder, and another run's makes no folder.
        check_config(cfg)
    folder = claim_folder(run_dir or cfg.run_dir, cfg, reuse=bool(run_dir))
    cfg.run_dir = escaped(str(folder))
    OmegaConf.save(cfg, folder / "config.yaml", resolve=True)
    with log_to_file(folder / "run.log"):
        try:
            if run_dir:
                check_config(cfg)
            result = get_method(cfg.task._target_)(cfg, folder)
        except BaseException as error:
            log.debug("The run ended early.", exc_info=error)
            status = "failed" if isinstance(error, Exception) else "stopped"
            save_result(folder, {"status": status, "error": str(error)})
            raise
    return save_result(folder, {"status": "finished", **result})


def exit_status(work: Callable[[], dict[str, Any] | None]) -> int:
    """Do the work, and turn each way in which it can end into a message and a status."""
    log_to_console()
    try:
        result = work()
    except UserError as error:
        log.error(error)
        return 2
    except KeyboardInterrupt:
        log.warning("Stopped by Ctrl-C.")
        return 130
    except Exception:
        traceback.print_exc()
        return 1
    return 2 if result and result["status"] == "failed" else 0
