"""Tables and tiny models that the text tests generate."""

import csv
import io
import json
import string
import tempfile
from pathlib import Path

import numpy as np
import torch

WORDS = {"neg": ["bad", "awful", "dull"], "pos": ["good", "great", "fine"]}
FILLER = ["the", "film", "was", "very", "and", "plot", "a", "it"]


def reviews(count, seed=0, longest=30):
    """(text, label) rows of many lengths. Each text ends in its own number."""
    rng = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        label = ("neg", "pos")[rng.integers(2)]
        words = [*rng.choice(WORDS[label], 2), *rng.choice(FILLER, rng.integers(1, longest))]
        rows.append((f"{' '.join(words)} {number}", label))
    return rows


def as_csv(rows, header=("text", "label"), **options):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | options).writerows(
        [header] * bool(header) + rows
    )
    return buffer.getvalue()


def rows_of(datamodule, split="train"):
    """(text, class name) in file order, decoded from the batches of a `text_scratch` module."""
    from tokenizers import decoders

    found = {}
    for batch in datamodule.dataloader(split):
        for ids, mask, label, index in zip(
            *(batch[key] for key in ("input_ids", "attention_mask", "label", "index")), strict=True
        ):
            tokens = [datamodule.tokenizer.backend.id_to_token(n) for n in ids[mask == 1].tolist()]
            texts = decoders.ByteLevel().decode(tokens).split("<|end|>")
            assert int(index) not in found
            name = datamodule.classes[label] if label >= 0 else None
            found[int(index)] = (*(text.strip() for text in texts[:-1]), name)
    return [found[index] for index in sorted(found)]


def tokenizer_of(kind, tokens, merges=(), **options):
    """Load a "bert" or "gpt2" tokenizer from files, which transformers 4 and 5 both accept."""
    from transformers import AutoTokenizer

    files = {
        "vocab.txt": "\n".join(tokens),
        "vocab.json": json.dumps({token: at for at, token in enumerate(tokens)}),
        "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, merges), ""]),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        return AutoTokenizer.from_pretrained(folder, tokenizer_type=kind, **options)


def tiny_bert(folder, extra=(), **options):
    from transformers import BertConfig, BertModel

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER, *WORDS["neg"], *WORDS["pos"]]
    words += [*string.digits, *(f"##{digit}" for digit in string.digits), *extra]
    options = {"model_max_length": 48} | options
    tokenizer_of("bert", words, **options).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 64}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=1, num_attention_heads=1, **sizes)
    torch.manual_seed(0)
    BertModel(config).save_pretrained(folder)
    return folder


def tiny_gpt(folder):
    """Its tokenizer has neither a pad token nor a maximum length."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2Model

    tokenizer_of("gpt2", [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]).save_pretrained(folder)
    config = GPT2Config(vocab_size=257, n_embd=8, n_layer=1, n_head=1, n_positions=40)
    GPT2Model(config).save_pretrained(folder)
    return folder


CHATML = (
    "{% for m in messages %}{{ '<|start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content + '<|end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
)


def unmarked(template):
    return template.replace("{% generation %}", "").replace("{% endgeneration %}", "")


def tiny_chat(folder, template=unmarked(CHATML)):  # noqa: B008
    """A Llama whose turns end with another token than its texts do."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import LlamaConfig, LlamaForCausalLM

    merges = [("Ċ", "Ċ"), ("Ġ", "i"), ("Ġi", "s"), ("I", "t"), ("Ġ", "It")]
    tokens = [*sorted(ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"]
    tokenizer = tokenizer_of("gpt2", tokens, merges, chat_template=template)
    tokenizer.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 1024}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder
