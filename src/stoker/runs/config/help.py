"""The `--help` page, made from the first comment of each config file."""

import re
from pathlib import Path

from stoker.runs.config.compose import all_options

_USAGE = """\
usage: {command} [group=option ...] [key=value ...]
       {command} -m key=a,b,c ...     run every combination
       {command} --cfg job ...        print the config with every key, and stop

examples:
  {command} data=cifar loader=windows_safe
  {command} data=image_folder data.root=photos trainer.max_epochs=5
  {command} data=image_list data.root=labels.csv model.name=resnet50.a1_in1k
  {command} data=text data.root=reviews.csv
  {command} data=image_folder data.root=photos finetune=probe
  {command} task=doctor data=image_folder data.root=photos
  {command} -m task=bench loader.num_workers=0,2,4

common keys:
  data.root  data.targets  data.image_size  data.cache  data.on_error  loader.batch_size
  compile  tta  model.name  optim.lr  trainer.max_epochs  trainer.accelerator  seed  run_dir
  loader.num_workers  monitor.metric
"""


def help_text(conf: Path, command: str) -> str:
    """Return the usage text, followed by every option of every config group."""
    groups, lines = all_options(conf), []
    for line in _USAGE.format(command=command).split("\n"):
        data = re.search(r" data=(\w+)", line)
        # Skip an example whose data option the project has dropped.
        if not data or data[1] in [path.stem for path in groups["data"]]:
            lines.append(line)
    for group, files in groups.items():
        lines.append(f"{group}=")
        lines += [f"  {path.stem:<15} {_first_comment(path)}" for path in files]
    return "\n".join(lines)


def _first_comment(path: Path) -> str:
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    return next((s[2:] for s in lines if s.startswith("# ") and "@package" not in s), "")
