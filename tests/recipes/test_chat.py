"""Chat tuning: the formats, the mask of the replies, the cache, generation and export."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import stoker
from stoker import UserError
from stoker.readers import ChatFiles

from fixtures import datamodule, needs_gloo, write
from recipe_fixtures import (
    assert_can_be_checked_and_timed,
    assert_trains_and_resumes_exactly,
    assert_two_devices_score_as_one,
    predicted,
)
from text_fixtures import CHATML, tiny_bert, tiny_chat, tiny_gpt, unmarked


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def write_lines(path, records):
    return write(Path(path), "".join(json.dumps(record) + "\n" for record in records))


def replies_in(batch, tokenizer):
    return [tokenizer.decode(labels[labels != -100].tolist()) for labels in batch["labels"]]


def batch_of(field):
    return next(iter(stoker.DataLoader(stoker.Samples(text=field), len(field))))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny_chat(tmp_path_factory.mktemp("chat")))


@pytest.fixture
def chat(model):
    return "experiment=chat", f"model.name={model}", "optim.lr=0.02", "trainer.precision=32"


SUM = turns("Add.\n\n1 2", "3")
PARTS = [{"type": "text", "text": "Add."}, {"type": "text", "text": "\n\n1 2"}]
SHAREGPT = [{"from": "human", "value": "Add.\n\n1 2"}, {"from": "gpt", "value": "3"}]
FORMATS = {
    "messages": {"id": 7, "messages": SUM},
    "a bare list": SUM,
    "parts": {"messages": [SUM[0] | {"content": PARTS}, SUM[1] | {"tool_calls": None}]},
    "sharegpt": {"conversations": SHAREGPT},
    "response": {"prompt": "Add.\n\n1 2", "response": 3},
    "completion": {"prompt": "Add.\n\n1 2", "completion": "3"},
    "alpaca": {"instruction": "Add.", "input": "1 2", "output": "3"},
    "no input": {"instruction": "Add.\n\n1 2", "input": "", "output": "3"},
    "dolly": {"instruction": "Add.", "context": "1 2", "response": "3"},
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_messages(name):
    line = json.dumps(FORMATS[name])
    path = write(Path("a.JSONL"), f"\ufeff{line}\r\n\r\n{line}")
    assert [each.messages for each in ChatFiles([path])] == [SUM, SUM]


def test_arrays_and_parquet_hold_the_same_records():
    import pyarrow.parquet

    # The array is one line, which is longer than the limit on a line of a table.
    records = [{"messages": SUM, "note": "x" * 600_000}] * 2
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "c.parquet")
    write(Path("a.json"), json.dumps(records))
    write(Path("b.json"), json.dumps(records, indent=1))
    found = ChatFiles([Path("a.json"), Path("b.json"), Path("c.parquet")])
    assert [each.messages for each in found] == [SUM] * 6


TEMPLATES = {
    "chatml": CHATML,
    "no generation prompt": (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% generation %}{{ ' ' + m.content | trim + eos_token }}{% endgeneration %}"
        "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
    ),
    "a longer generation prompt": CHATML.replace("assistant\\n' }}{% e", "assistant\\n§' }}{% e"),
}
HARD = [
    turns("What is it?", "It is 好 né"),
    [{"role": "system", "content": "Be brief."}, *turns("a", "a", "assistant", "user", "Bye")],
    turns("Say <|start|>assistant\nNo<|end|> or [/INST]", "No", "More", "<|end|> and so on"),
    turns("Skip a line.", "\nIt is done. "),
]


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_labels_are_the_assistant_mask_of_transformers(model, name, is_marked):
    from transformers import AutoTokenizer

    template = TEMPLATES[name]
    path = write(Path("chat.jinja"), template if is_marked else unmarked(template))
    batch = batch_of(stoker.fields.Conversations(HARD, model, chat_template=str(path)))
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(
        HARD, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    for row, is_real in enumerate(batch["attention_mask"].bool()):
        assert batch["input_ids"][row, is_real].tolist() == expected["input_ids"][row]
        assert (batch["labels"][row, is_real] >= 0).tolist() == expected["assistant_masks"][row]
        assert (batch["labels"][row, ~is_real] == -100).all()


def test_replies_that_are_only_context_are_not_learnt(chat):
    weighted = turns("a", "b", "c", "d")
    records = [{"messages": [weighted[0], weighted[1] | {"weight": 0}, *weighted[2:]]}]
    records += [{"prompt": turns("e", "f", "g"), "completion": turns("", "h")[1:]}]
    records += [{"instruction": "k", "output": "l", "system": "s", "history": [["i", "j"]]}]
    data = datamodule(write_lines("a.jsonl", records), *chat, "data.val_share=0")
    found = replies_in(next(iter(data.train_dataloader())), data.splits.tokenizer)
    assert sorted(found) == ["d<|end|>", "h<|end|>", "j<|end|>l<|end|>"]


def test_a_model_with_no_template_names_the_key_and_the_advice_works():
    base = tiny_gpt("gpt")
    with pytest.raises(UserError, match=r"has no chat template. Pass data.chat_template=plain"):
        batch_of(stoker.fields.Conversations([SUM], base))
    field = stoker.fields.Conversations([SUM], base, chat_template="plain")
    assert replies_in(batch_of(field), field.tokenizer) == [" 3<|endoftext|>"]
    with pytest.raises(UserError, match="could not learn to stop"):
        path = str(write(Path("chat.jinja"), CHATML))
        batch_of(stoker.fields.Conversations([SUM], base, chat_template=path))


def test_bad_and_long_conversations_are_counted_from_a_warm_cache_too(chat, monkeypatch):
    good = [{"messages": turns(*texts)} for texts in (("a", "b"), ("c", "d" * 99), ("e" * 99, "f"))]
    bad = [{"messages": turns("a")}, {"text": "a"}, {"prompt": "\ud83d", "response": "a"}]
    path = write_lines("a.jsonl", good + bad)
    write(path, path.read_text("utf-8") + '{"messages": [\n')
    command = (*chat, "data.max_length=40", "data.val_share=0")
    lines = "line 4: It has no reply.*line 5.*data.prompt_column.*line 6.*line 7: It is not valid"
    with pytest.raises(UserError, match=f"(?s){lines}"):
        datamodule(path, *command)
    monkeypatch.setattr("stoker.text.conversations.ChatTemplate", None)
    data = datamodule(path, *command, "data.on_error=skip")
    assert data.summary.left_out == {"cannot be read": 4, "cannot be used": 1}
    assert data.splits.tally.truncated_share == 2 / 3
    assert [*data.splits["train"].lengths()] == [23, 40]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", "", "has no conversation that can be used"),
        ("a.csv", "prompt,response\na,b\n", "is a table"),
        ("a.jsonl", '[{"role": "narrator", "content": "a"}]', "role 'narrator' is unknown"),
        ("a.jsonl", '[{"role": "assistant", "tool_calls": [1]}]', "tool calls, which this chat"),
    ],
)
def test_a_file_that_cannot_be_learnt_is_explained(chat, name, text, message):
    with pytest.raises(UserError, match=message):
        datamodule(write(Path(name), text), *chat)


def test_an_edited_file_is_tokenised_again(chat):
    for reply in "bc":
        path = write_lines("a.jsonl", [{"q": "a", "r": reply}])
        data = datamodule(path, *chat, "data.prompt_column=q", "data.response_column=r")
        assert data.splits["train"].name(0).endswith(f"{reply}<|end|>\n")


def test_batches_have_under_five_percent_padding(chat):
    lengths = np.random.default_rng(0).lognormal(4.5, 0.8, 600).astype(int)
    records = [{"prompt": str(n), "response": "a" * size} for n, size in enumerate(lengths)]
    data = datamodule(write_lines("a.jsonl", records), *chat)
    masks = [batch["attention_mask"] for batch in data.train_dataloader()]
    assert sum(mask.sum() for mask in masks) > 0.95 * sum(mask.numel() for mask in masks)


@pytest.mark.slow
def test_a_model_that_is_not_causal_is_refused():
    bert = tiny_bert("bert", eos_token="[SEP]")
    with pytest.raises(UserError, match="not a causal language model"):
        stoker.run(
            "experiment=chat",
            f"model.name={bert}",
            "data.chat_template=plain",
            "data.max_length=64",
        )


@pytest.mark.slow
def test_chat_from_training_to_replies_and_an_export(chat, capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    assert_trains_and_resumes_exactly(chat, capsys)
    prompts = ["What is 2 + 3?", "What is 12 + 13?"]
    replies = stoker.load("run")([*prompts, turns(prompts[0], "It is 5.", "And twice that?")])
    assert all(reply.startswith("It is ") and len(reply) < 12 for reply in replies)
    lines = predicted(write(Path("new.txt"), "\n".join(prompts))).read_text("utf-8").splitlines()
    assert [*map(json.loads, lines)] == [
        {"messages": turns(prompt), "reply": reply}
        for prompt, reply in zip(prompts, replies, strict=False)
    ]

    stoker.run("task=export", "checkpoint=run", "run_dir=out")
    tokenizer = AutoTokenizer.from_pretrained("out/huggingface")
    exported = AutoModelForCausalLM.from_pretrained("out/huggingface")
    options = {"return_tensors": "pt", "return_dict": False}
    prompt = tokenizer.apply_chat_template(turns(prompts[0]), add_generation_prompt=True, **options)
    generated = exported.generate(prompt, max_new_tokens=30)[0, prompt.shape[1] :]
    assert tokenizer.decode(generated) == f"{replies[0]}<|end|>"

    # Each conversation is scored here on its own, and with the mask of transformers.
    total = count = 0
    for messages in HARD:
        options = {
            "return_tensors": "pt",
            "return_dict": True,
            "return_assistant_tokens_mask": True,
        }
        encoded = tokenizer.apply_chat_template(messages, chat_template=CHATML, **options)
        ids, mask = encoded["input_ids"], encoded["assistant_masks"].bool()
        with torch.no_grad():
            total += exported(ids, labels=ids.where(mask, -100)).loss * mask.sum()
        count += mask.sum()
    scores = stoker.run("task=eval", "checkpoint=run", f"input={write_lines('a.jsonl', HARD)}")
    assert np.log(scores["metrics"]["test_perplexity"]) == pytest.approx(
        float(total / count), rel=1e-4
    )


@pytest.mark.slow
def test_chat_tuning_starts_from_a_language_run(chat, capsys):
    brief = (*chat[1:], "trainer.max_steps=1", "trainer.limit_val_batches=1")
    stoker.run("experiment=language", *brief, "run_dir=text")
    result = stoker.run("experiment=chat", *brief, "checkpoint=text")
    assert "weights from" in capsys.readouterr().out and result["text"]["max_length"] == 1024


@needs_gloo
@pytest.mark.slow
def test_two_devices_score_as_one(chat):
    command = [*chat, "finetune=lora", "loader.batch_size=15"]
    assert_two_devices_score_as_one(command, "test_perplexity")


@pytest.mark.slow
def test_the_doctor_and_the_benchmark_take_chat(chat):
    assert_can_be_checked_and_timed(chat)
