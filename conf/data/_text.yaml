# @package data
# The keys that every text data option has.
defaults: [_splits, _table]
_target_: stoker_project.data.text.TextDataModule
text_column: null # A column's name or 0-based index.
pair_column: null # The column of the second text, for sentence pairs.
class_file: auto # A file with one class name on each line. auto looks for names such as class.txt.
max_length: null # Texts are truncated to this many tokens. null uses the model's limit, up to 512.
padding: longest # Or max_length, which pads every batch to data.max_length.
pad_multiple: 1 # Pad to a multiple of this length. 8 suits a GPU's tensor cores.
bucket: true # Put texts of similar length in the same batch, which reduces padding.
cache: auto # Or memory, disk or none.
cache_dir: null # The default is $STOKER_CACHE, or else your user cache folder.

sampler: ${sampler}
inputs: ${inputs}
