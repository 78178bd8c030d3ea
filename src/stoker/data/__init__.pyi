from .context import Context as Context
from .dali import DaliEngine as DaliEngine
from .splits import Splits as Splits
from .validation import Fold as Fold
from .validation import Folds as Folds
from .validation import Share as Share
from .validation import hold_out as hold_out
