"""`task=train`: what `python train.py` does, unless another task is chosen."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from stoker import training_run


def train(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    """Fit a module, then score its best checkpoint on the test split."""
    with training_run(cfg, run_dir) as run:
        # Lightning's own Trainer, with checkpoints, clean stops and a speed monitor added.
        trainer = run.build_trainer()
        datamodule = run.build_datamodule()  # From conf/data.
        module = run.build_module()  # From conf/module, conf/model and conf/optim.

        # For a new run, `last_checkpoint` is None.
        trainer.fit(module, datamodule=datamodule, ckpt_path=run.last_checkpoint, weights_only=True)

        test_scores = []
        if run.can_test:
            run.load_best_weights()
            test_scores = trainer.test(module, datamodule=datamodule, verbose=False)

        return run.finish(test_scores)  # Writes result.json, the tables and the plots.
