import pytest
import torch

import stoker
from stoker.loading.batch import to_device

from image_fixtures import TINY_RUN

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("engine", ["threads", "processes"])
@pytest.mark.parametrize("augment", ["imagenet", "on_device"])
def test_pinned_batches_are_prepared_on_the_gpu_as_on_the_cpu(load, pets, engine, augment):
    datamodule = load(pets, f"loader.engine={engine}", f"augment={augment}")
    for batch in datamodule.train_dataloader():
        assert batch["image"].is_pinned()
        on_gpu = datamodule.prepare_batch(to_device(batch, torch.device("cuda", 0)), train=True)
        on_cpu = datamodule.prepare_batch(batch, train=True)
        assert torch.allclose(
            on_gpu["image"].cpu(), on_cpu["image"], atol=0.02
        )  # A CPU jitters bytes.


def test_a_run_on_the_gpu_uses_mixed_precision(pets, capsys):
    result = stoker.run(f"data.root={pets}", "trainer.max_epochs=8", *TINY_RUN)
    assert result["loader"]["pin_memory"]
    assert "16-mixed" in capsys.readouterr().out
