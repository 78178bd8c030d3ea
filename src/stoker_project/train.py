"""The training task, `task=train`, which `python train.py` runs by default."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from stoker import training_run


def train(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    """Fit a module, then score its best checkpoint on the test split."""
    with training_run(cfg, run_dir) as run:
        # This is an ordinary Lightning Trainer, with callbacks that save checkpoints, stop cleanly
        # on Ctrl-C, and measure speed.
        trainer = run.build_trainer()
        # The data module is built from conf/data.
        datamodule = run.build_datamodule()
        # The LightningModule is built from conf/module, conf/model and conf/optim.
        module = run.build_module()

        # A resumed run continues from `last_checkpoint`. For a new run, that is None.
        trainer.fit(module, datamodule=datamodule, ckpt_path=run.last_checkpoint, weights_only=True)

        test_scores = []
        if run.can_test:
            run.load_best_weights()
            test_scores = trainer.test(module, datamodule=datamodule, verbose=False)

        # Write result.json, the tables and the plots.
        return run.finish(test_scores)
