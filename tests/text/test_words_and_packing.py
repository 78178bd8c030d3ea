"""Tagged words and packed rows, against what transformers makes of the same texts."""

import pickle

import pytest
import torch
from transformers import AutoTokenizer

from stoker import DataLoader, Samples, UserError, fields

from text_fixtures import reviews, tiny_bert, tiny_gpt

TEXTS = [text for text, _ in reviews(60, longest=6)]
WORDS = [f"{text} {number}17".split() for number, text in enumerate(TEXTS)]
TAGS = [["B" if word[0].isdigit() else f"I{len(word) % 2}" for word in own] for own in WORDS]


def test_each_words_tag_is_on_its_first_token():
    words = fields.Words(WORDS, TAGS, tiny_bert("bert"))
    [batch] = DataLoader(Samples(words=words), 60)
    expected = AutoTokenizer.from_pretrained("bert")(WORDS, is_split_into_words=True, padding=True)
    assert all(batch[key].tolist() == expected[key] for key in ("input_ids", "attention_mask"))
    for row, tags in enumerate(TAGS):
        labels = [-100] * batch["labels"].shape[1]
        for place, tag in enumerate(tags):
            labels[expected.word_to_tokens(row, place).start] = words.classes.index(tag)
        assert batch["labels"][row].tolist() == labels


def test_a_tokenizer_of_bytes_sees_the_spaces_between_words():
    words = fields.Words([["né", "a b", "ok"]], [["x", "y", "x"]], tiny_gpt("gpt"))
    sample = Samples(words=words)[0]
    assert words.tokenizer.decode(sample["input_ids"].tolist()) == "né a b ok"
    assert sample["labels"].tolist() == [0, -100, -100, -100, 1, -100, -100, -100, 0, -100]


def test_a_word_with_no_token_keeps_its_tag():
    words = fields.Words([["1", "\u200d", " ", "2"]], [[0, 1, 1, 0]], tiny_bert("bert"))
    assert Samples(words=words)[0]["labels"].tolist() == [-100, 0, 1, 1, 0, -100]


@pytest.mark.parametrize(
    ("words", "tags", "message"),
    [
        (["1", "2", "3"], ["a", "b"], "Sample 0 has 3 words, '1 2 3', and the tags"),
        ("1 2", ["a", "b"], "Give it a list of words"),
        (["1"] * 48, ["a", "b"] * 24, "Sample 0 has 50 tokens, and the model takes 48"),
    ],
)
def test_no_word_loses_its_tag(words, tags, message):
    with pytest.raises(UserError, match=message):
        Samples(words=fields.Words([words], [tags], tiny_bert("bert")))


def test_other_tags_make_another_dataset_of_the_same_samples():
    tags = ([["a", "b"]], [["b", "a"]])
    one, other = (Samples(words=fields.Words([["1", "2"]], own, "text_scratch")) for own in tags)
    assert one.ids() == other.ids() and one.digest() != other.digest()


@pytest.mark.parametrize("pack", [2, 7, 40])
def test_packed_rows_hold_every_token_once_and_an_end_after_each_text(pack):
    texts = ["A long text. " * 9 + "It ends.", *TEXTS * 5]
    samples = Samples(text=fields.Text(texts, tiny_gpt("gpt"), pack=pack))
    [batch] = DataLoader(pickle.loads(pickle.dumps(samples)), len(samples))
    tokenizer = AutoTokenizer.from_pretrained("gpt")
    expected = tokenizer("".join(text + tokenizer.eos_token for text in texts))["input_ids"]
    assert batch["input_ids"][batch["attention_mask"].bool()].tolist() == expected
    assert batch["input_ids"].shape == (-(-len(expected) // pack), pack)
    assert samples.name(0).strip() == texts[0][:pack].strip()
    assert torch.equal(samples.only(slice(-2, None))[0]["input_ids"], batch["input_ids"][-2])


def test_packed_texts_have_no_other_field():
    with pytest.raises(UserError, match="joins or divides its texts"):
        Samples(text=fields.Text(TEXTS, "text_scratch", pack=16), label=fields.Classes([0, 1] * 30))
