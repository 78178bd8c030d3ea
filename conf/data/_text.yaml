# @package data
# The keys that all text data shares.
defaults: [_splits, _table]
_target_: stoker_project.data.text.TextDataModule
text_column: null # A name, or a number from 0.
pair_column: null # The second text of a pair.
class_file: auto # One class name a line. auto looks for class.txt and the like; null does not.
max_length: null # Tokens. The model's limit, up to 512.
padding: longest # Or max_length: every batch as wide as that.
pad_multiple: 1 # 8 suits a GPU's tensor cores.
bucket: true # Texts of like length share a batch.
cache: auto # Or memory, disk or none.
cache_dir: null # $STOKER_CACHE, or the user's cache folder.

sampler: ${sampler}
inputs: ${inputs}
