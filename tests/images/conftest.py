import pytest

from fixtures import datamodule
from image_fixtures import write_dataset


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    """Class folders of mixed sizes: 36 images to train on and 9 to test. Do not change them."""
    return write_dataset(tmp_path_factory.mktemp("shared") / "pets")


@pytest.fixture
def load():
    """Makes data modules for small images, and stops their workers afterwards."""
    made = []

    def make(root, *overrides):
        base = ["data=image_folder", "data.image_size=16", "loader.batch_size=8"]
        made.append(datamodule(root, *base, "model=cifar_resnet", *overrides))
        return made[-1]

    yield make
    for data in made:
        data.close()
