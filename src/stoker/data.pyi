from .loading.context import Context as Context
from .loading.dali import DaliEngine as DaliEngine
from .readers.splits import Fold as Fold
from .readers.splits import Folds as Folds
from .readers.splits import Share as Share
from .readers.splits import Splits as Splits
from .readers.splits import hold_out as hold_out
