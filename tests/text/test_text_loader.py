"""`stoker.text_loader` gives the batches of `train.py`."""

from pathlib import Path

import pytest

import stoker

from fixtures import python, same_batches, write
from text_fixtures import as_csv, reviews, tiny_bert


@pytest.fixture
def texts():
    return write(Path("texts/reviews.csv").absolute(), as_csv(reviews(60)))


@pytest.mark.parametrize("pretrained", [False, True])
def test_it_gives_the_batches_of_a_run(load_text, texts, pretrained):
    name = tiny_bert(Path("bert").absolute()) if pretrained else "text_scratch"
    model = ("model=transformer", f"model.name={name}") if pretrained else ()
    data = load_text(texts, "data.val_share=0.1", *model)
    for split in ("train", "val"):  # The second takes its tokenizer from the cache.
        with stoker.text_loader(texts, split, tokenizer=name, batch_size=8) as loader:
            for _ in range(2):
                assert same_batches([*loader], [*data.dataloader(split)])


def test_a_tokenizer_that_has_changed_is_loaded_anew(texts):
    sizes = [
        stoker.text_loader(
            texts, tokenizer=tiny_bert(Path("bert"), extra)
        ).data.tokenizer.vocab_size
        for extra in ([], ["new"])
    ]
    assert sizes[1] == sizes[0] + 1


@pytest.mark.slow
def test_warm_it_imports_no_framework(texts):
    loader = f"stoker.text_loader({str(texts)!r}, tokenizer={str(tiny_bert(Path('bert')))!r})"
    code = f"import stoker, sys; next(iter({loader})); print(*sys.modules)"
    cold, warm = (set(python("-c", code).stdout.split()) for _ in range(2))
    assert "transformers" in cold and not {"hydra", "omegaconf", "lightning"} & cold
    assert "tokenizers" in warm and "transformers" not in warm
