from .bpe import scratch_inputs as scratch_inputs
from .collate import PadCollate as PadCollate
from .collate import Padding as Padding
from .tally import TokenTally as TokenTally
from .tokenizer import MaxLength as MaxLength
from .tokenizer import TextInputs as TextInputs
from .tokenizer import Tokenizer as Tokenizer
