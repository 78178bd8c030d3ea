"""The `--help` page, made from the first comment of each config file."""

import re
from pathlib import Path

from stoker.core.project import BUILT_IN_CONF, current_project
from stoker.runs.config.search_path import all_options

_USAGE = """\
usage: {command} [group=option ...] [key=value ...]
       {command} -m key=a,b,c ...     run a sweep over every combination
       {command} --cfg job ...        print the config with every key, and exit
       {command} --version            print Stoker's release
       stoker new FOLDER [--with PARTS]     start a project; see stoker new --help
       stoker add PARTS                     add parts to the current project

examples:
  {command} data=cifar loader=windows_safe
  {command} data=image_folder data.root=photos trainer.max_epochs=5
  {command} data=image_list data.root=labels.csv model.name=resnet50.a1_in1k
  {command} data=text data.root=reviews.csv
  {command} data=image_folder data.root=photos finetune=probe
  {command} task=doctor data=image_folder data.root=photos
  {command} -m task=bench loader.num_workers=0,2,4
  {command} task=predict checkpoint=runs/mine input=new_photos

common keys:
  data.root            the folder, file or URL of the data
  data.targets         classes, tags (multi-label classification) or values (regression)
  data.image_size      the size of the network's input, in pixels
  data.cache           where decoded samples are kept: auto, memory, disk or none
  data.on_error        raise, or skip to leave out unreadable samples
  model.name           the name of a pretrained model
  optim.lr             the learning rate
  loader.batch_size    the batch size on each device
  loader.num_workers   the number of workers that load batches
  trainer.max_epochs   the number of epochs
  trainer.accelerator  auto, cpu, cuda or mps
  monitor.metric       the metric that selects the best checkpoint
  compile              true runs the network through torch.compile
  tta                  flip turns on test-time augmentation
  seed                 the random seed
  run_dir              the folder for the run's results
  resume               a run folder whose training continues

config files (a project's file replaces a built-in file of the same name):
  project   {project}
  built in  {built_in}
"""


def help_text(command: str) -> str:
    """Return the usage text, followed by every option of every config group."""
    groups, lines = all_options(), []
    usage = _USAGE.format(command=command, project=current_project().conf, built_in=BUILT_IN_CONF)
    for line in usage.split("\n"):
        data = re.search(r" data=(\w+)", line)
        # Skip an example whose data option the project does not have.
        if not data or data[1] in [path.stem for path in groups.get("data", ())]:
            lines.append(line)
    for group, files in groups.items():
        lines.append(f"{group}=")
        lines += [f"  {path.stem:<15} {_first_comment(path)}" for path in files]
    return "\n".join(lines)


def _first_comment(path: Path) -> str:
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    return next((s[2:] for s in lines if s.startswith("# ") and "@package" not in s), "")
