import pytest

import stoker


@pytest.fixture
def load_text():
    """Makes text data modules, by default with no hold-out, and stops their workers afterwards."""
    made = []

    def make(root, *overrides):
        base = ["data=text", "model=text_scratch", "data.val_share=0", "loader.batch_size=8"]
        made.append(stoker.datamodule(*base, *[f"data.root={root}"] * bool(root), *overrides))
        return made[-1]

    yield make
    for datamodule in made:
        datamodule.close()
