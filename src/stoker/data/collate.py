"""The `collate_fn` of a `DataLoader` over `Samples`, whose fields make their own batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.data.planned import Planned
from stoker.errors import UserError
from stoker.fields.field import Arrival
from stoker.fields.samples import Rows, Samples
from stoker.loading.worker import fetch_here


@dataclass(eq=False)
class FieldCollate:
    """The engine needs only its attributes. It is called where a library, such as Accelerate, has
    made an ordinary DataLoader from ours."""

    samples: Samples
    trains: bool
    keeps_index: bool = True  # Whether `index` is a row from before any split.

    @classmethod
    def of(cls, samples: Samples, augment: Any, trains: bool, collate_fn: Any) -> "FieldCollate":
        """`collate_fn` is one of these if Lightning is rebuilding a loader."""
        if collate_fn is not None and not isinstance(collate_fn, FieldCollate):
            raise UserError("The fields of Samples make their own batches. Leave out collate_fn.")
        if augment is not None:
            if (augmented := samples.with_augment(augment)).fields == samples.fields:
                raise UserError("`augment` needs Samples that have an Image field. Leave it out.")
            samples = augmented
        return cls(samples.for_training(trains), trains, not collate_fn or collate_fn.keeps_index)

    @classmethod
    def of_plan(cls, plan: Planned) -> "FieldCollate":
        return cls(plan.loaders.splits[plan.split], plan.split == "train", plan.keeps_index)

    def __call__(self, items: Rows) -> Any:
        seed = int(torch.randint(2**62, ()))
        batch = self.with_index(fetch_here(self.samples.fetcher(), np.asarray(items.rows), seed))
        num_classes = len(self.samples.classes) if self.samples.kind == "classes" else 0
        for name, field in self.samples.fields.items():
            batch = field.prepare(
                batch, name, Arrival(self.trains, False, lambda: seed, num_classes)
            )
        return dict(batch)

    def with_index(self, batch: Any) -> Any:
        """A fetcher's `index` is a row of these samples, and a user's may be one from before."""
        if self.keeps_index and self.samples.rows is not None:
            batch["index"] = torch.from_numpy(self.samples.index_of(batch["index"].cpu().numpy()))
        return batch
