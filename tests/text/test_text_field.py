"""A `Text` field gives its tokenizer's own tokens."""

import pytest
import torch
from transformers import AutoTokenizer

from stoker import DataLoader, Samples, UserError, fields

from text_fixtures import reviews, tiny_bert

TEXTS = [text for text, _ in reviews(200)]


@pytest.mark.parametrize("pairs", [None, TEXTS[::-1]], ids=["single", "pairs"])
def test_a_batch_is_what_the_tokenizer_makes(pairs, capsys):
    samples = Samples(text=fields.Text(TEXTS, tiny_bert("bert"), pairs, max_length=24))
    [batch] = DataLoader(samples, 200)
    options = {"padding": True, "truncation": True, "max_length": 24, "return_tensors": "pt"}
    expected = AutoTokenizer.from_pretrained("bert")(TEXTS, pairs, **options)
    assert batch.keys() >= {"input_ids", "attention_mask", *["token_type_ids"] * bool(pairs)}
    assert all(torch.equal(batch[key], expected[key]) for key in batch.keys() - {"index"})


def test_training_batches_texts_of_similar_lengths_and_another_split_shares_the_tokenizer():
    text = fields.Text(TEXTS, "text_scratch")
    masks = [batch["attention_mask"] for batch in DataLoader(Samples(text=text), 8, shuffle=True)]
    assert sum(map(torch.sum, masks)) > 0.85 * sum(map(torch.numel, masks))
    other = Samples(text=fields.Text(TEXTS[3:4], text.tokenizer))
    assert torch.equal(other[0]["input_ids"], Samples(text=text)[3]["input_ids"])
    assert other.name(0) == TEXTS[3]


def test_an_empty_text_and_a_second_field_of_texts_are_refused():
    with pytest.raises(UserError, match="nan for sample 1"):
        fields.Text(["fine", float("nan")], "text_scratch")
    title, body = (fields.Text(TEXTS, "text_scratch") for _ in range(2))
    with pytest.raises(UserError, match="pass `pairs` to a single Text field"):
        next(iter(DataLoader(Samples(title=title, body=body))))
