"""`task=doctor`: check the host, the data, the workers and the model before a long run."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from stoker.cache.cache import cache_folder
from stoker.core.console import log, say
from stoker.core.errors import UserError
from stoker.core.host import detect_host
from stoker.loading.plan import Weighted
from stoker.loading.settings import resolve
from stoker.reports.files import write_left_out, write_reports
from stoker.reports.plots import plot_cards
from stoker.runs.build import build, describe, make_datamodule, make_trial_runner
from stoker.runs.classes import python_steps
from stoker.runs.diagnosis import data_checks, host_checks
from stoker.runs.diagnosis.data_checks import first_batches, overfits
from stoker.runs.diagnosis.host_checks import Finding
from stoker.runs.diagnosis.trials import TrialRunner
from stoker.runs.reports import batch_cards
from stoker.samples.batch import tensors_in
from stoker.samples.field import Workload
from stoker.training.devices import cuda_fault, device_type, named_devices
from stoker.training.plain_data import Data
from stoker.training.protocols import CorrectsImbalance
from stoker.training.trainer import quiet_lightning


class _Report:
    def __init__(self) -> None:
        self.checks: dict[str, dict[str, str]] = {}

    def check(self, name: str, run: Callable[..., Any], *arguments: Any) -> Any:
        """Run a check, and record its `Finding`.

        An exception is recorded as a failure. Any other return value is returned to the caller.
        """
        try:
            found = run(*arguments)
        except Exception as error:
            log.debug(f"The check of {name} raised an error.", exc_info=error)
            said = "\n".join([str(error).strip(), *getattr(error, "__notes__", ())])
            crash = f"{type(error).__name__}: {said}\nThe traceback is in run.log."
            found = Finding("fail", said if isinstance(error, UserError) else crash)
        if not isinstance(found, Finding):
            return found
        self.checks[name] = found._asdict()
        text = found.text.replace("\n", "\n" + " " * 21)
        log.info(f"{found.status.upper():<5} {name:<14} {text}")
        return None


@quiet_lightning()
def run_doctor(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    """Check the host, the data, the workers and the model before a long run.

    This is `task=doctor`. Each check prints PASS, WARN or FAIL, and the task fails if any check
    fails.

    Args:
        cfg: The config of the run to check.
        run_dir: The run folder, which gets `batches.png` for image data.

    Returns:
        The contents for `result.json`. Each check's status and text are under "checks".

    Example:
        >>> result = stoker.run("task=doctor", "data=image_folder", "data.root=photos")
        >>> status = result["checks"]["overlap"]["status"]
    """
    report = _Report()
    data = report.check("readable", make_datamodule, cfg)
    _check_host(report, cfg, data)
    if data:
        write_left_out(data.splits.left_out, run_dir)
        for name in data.splits.findings:
            report.check(name, data_checks.of_manifest, data, name)
        with closing(data):
            if identities := report.check("readable", data_checks.read_everything, data):
                report.check("readable", data_checks.readable, data)
                report.check("overlap", data_checks.overlap, data, identities)
                _check_pipeline(report, cfg, data, run_dir)
    statuses = [check["status"] for check in report.checks.values()]
    log.info("")
    say("doctor", ", ".join(f"{statuses.count(s)} {s}" for s in ("pass", "warn", "fail")))
    result = {"run_dir": str(run_dir), "checks": report.checks}
    result |= describe(data, run_dir) if data else {}
    if failed := [name for name, check in report.checks.items() if check["status"] == "fail"]:
        result |= {"status": "failed", "error": f"These checks failed: {', '.join(failed)}."}
    return result


def _check_host(report: _Report, cfg: DictConfig, data: Data | None) -> None:
    host = data.context.host if data else detect_host(device_type(cfg.trainer.accelerator))
    workload = data.loaders.workload if data else Workload(suits_threads=True, batch_bytes=0)
    settings = resolve(build(cfg, "loader"), host, workload)
    report.check("cores", host_checks.cores, host, settings)
    report.check("memory", host_checks.memory, host, settings, workload.batch_bytes)
    report.check("shared memory", host_checks.shared_memory, host, settings, workload.batch_bytes)
    report.check("open files", host_checks.open_files, host_checks.open_file_limit(), settings)
    gpus = host_checks.nvidia_gpus()
    chosen = torch.device("cuda", (named_devices(cfg.trainer.devices) or [0])[0])
    report.check("gpu", host_checks.gpu, gpus, cuda_fault(chosen) if gpus else None)
    folder = cache_folder(cfg.data.get("cache_dir"))
    if "cache_dir" in cfg.data and cfg.data.get("cache", "none") != "none":
        report.check("disk", host_checks.cache_disk, folder, host_checks.free_space(folder))
    report.check("cache", host_checks.cache_entries, folder)


def _check_pipeline(report: _Report, cfg: DictConfig, data: Data, run_dir: Path) -> None:
    inline = report.check("inline", first_batches, data, False)
    runner = report.check("model", make_trial_runner, cfg, data)
    corrected = isinstance(data.sampler, Weighted)
    if runner and isinstance(runner.module, CorrectsImbalance):
        corrected |= bool(runner.module.corrections)
    report.check("classes", data_checks.class_counts, data, corrected)
    report.check("shuffling", data_checks.shuffling, data)
    report.check("validation", data_checks.steady_validation, data)
    if steps := python_steps(data):
        text = f"These steps stay in Python, and so set the loader's pace: {'; '.join(steps)}."
        report.check("transforms", Finding, "warn", text)
    if not inline:
        return
    report.check("values", lambda: data_checks.value_range(data.prepare_batch(inline[0], True)))
    # Another backend, such as DALI, starts no worker process and may work on the GPU.
    has_workers = not data.loaders.request.backend and not data.loaders.workload.is_resident
    if has_workers:
        report.check("cpu data", data_checks.on_cpu, inline)
    if has_workers and data.loaders.request.prefer.max_processes != 0:
        report.check("pickling", data_checks.pickles, data)
        if report.checks["pickling"]["status"] == "pass":
            report.check("worker", data_checks.spawned_worker, data, inline)
    if runner:
        report.check("last batch", data_checks.last_batch, data, runner.module)
        report.check("learning", _overfits_unmixed, runner, inline[0])
    report.check("picture", _show_batches, data, run_dir)


def _overfits_unmixed(runner: TrialRunner, batch: Any) -> Finding:
    """Run `overfits` without MixUp and CutMix, because the loss on mixed labels cannot fall far."""
    with runner.data.without_mixing():
        return overfits(runner, batch)


def _show_batches(data: Data, run_dir: Path) -> Finding:
    images, lines = {}, []
    data.use(replace(data.loaders.request, num_workers=0))
    for split in ("train", "val"):
        loaders = data.loaders_of(split)
        if not loaders:
            continue
        batch = data.prepare_batch(next(iter(loaders[0])), train=split == "train")
        cards = batch_cards(data, data.splits.as_trained(data.classes), batch, split)
        if cards and cards[0].picture is not None:
            images[split] = cards
        elif data.splits.tokenizer:
            lines += [f"{split}, {card.caption}: {card.text[:200]!r}" for card in cards[:4]]
        else:
            shapes = ", ".join(f"{tensor.dtype} {[*tensor.shape]}" for tensor in tensors_in(batch))
            lines.append(f"{split}: {shapes}")
    if images:
        write_reports(run_dir, {"batches.png": partial(plot_cards, images)})
        lines.append(f"look at {run_dir / 'batches.png'}")
    return Finding("pass", "\n".join(lines))
