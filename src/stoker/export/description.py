"""`model.json`, `tokenizer.json` and the scripts: all that an exported network needs beside it."""

import json
from pathlib import Path
from typing import Any

from stoker.errors import UserError
from stoker.paths import write_text
from stoker.runs.predictor import Predictor
from stoker.samples.labels import GAP
from stoker.training.protocols import ScalesValues

FORMAT_VERSION = 1
_SCRIPTS = Path(__file__).with_name("scripts")


def write_description(
    predictor: Predictor, inputs: dict[str, Any], width: Any, folder: Path
) -> None:
    """`inputs` are the tensors of one batch, and `width` is the shape of one sample's outputs."""
    trained, facts = predictor.trained, predictor.trained.facts
    is_named = width == (len(trained.names),)
    description: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "targets": trained.kind if is_named else "values",
        "names": trained.names if is_named else [],
        "tta": predictor.stored.tta,
    }
    if trained.kind == "tags":
        description["thresholds"] = predictor.thresholds.tolist()
    if isinstance(predictor.module, ScalesValues) and trained.kind == "values":
        description |= {name: facts[name] for name in ("value_mean", "value_std")}
    script, settings = predictor.reader().splits["test"].inputs.for_export(inputs)
    description[script] = settings
    if columns := trained.preprocessing.get("features"):
        description["features"] = {"columns": columns, "gap": GAP.pattern}
        copy_script("features.py", folder / "features.py")
    if "tokenizer" in facts:
        write_text(folder / "tokenizer.json", whole_tokenizer(facts["tokenizer"]).to_str())
    write_text(folder / "model.json", json.dumps(description, indent=2) + "\n")
    copy_script(f"{script}.py", folder / "preprocess.py")


def copy_script(name: str, path: Path) -> None:
    """Write one of `scripts` to a path."""
    write_text(path, (_SCRIPTS / name).read_text("utf-8"))


def whole_tokenizer(tokenizer: Any) -> Any:
    """A `tokenizers.Tokenizer` that also cuts and pads as the run's batches did."""
    if not hasattr(tokenizer.backend, "enable_padding"):
        raise UserError(
            f"The tokenizer of {tokenizer.name} exists only as Python code of transformers, so it "
            "cannot be exported. Predict with stoker.load, or choose another model.name."
        )
    backend = type(tokenizer.backend).from_str(tokenizer.definition)
    backend.enable_truncation(tokenizer.max_length)
    token = backend.id_to_token(tokenizer.pad_id)
    backend.enable_padding(direction=tokenizer.pad_side, pad_id=tokenizer.pad_id, pad_token=token)
    return backend
