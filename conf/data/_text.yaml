# @package data
# The keys that all text data shares. Those left null are found from the file.
_target_: stoker_project.data.text.TextDataModule
root: null # A file, a glob, or a folder that holds the splits.
train: null # Splits named one by one.
val: null
test: null
val_share: 0.1 # Of train, held out if there is no validation split.
text_column: null # A name, or a number from 0.
pair_column: null # The second text of a pair.
label_column: null
header: null # true or false.
delimiter: null # tab, comma, semicolon, pipe, space (lines of `label text`), or the mark itself.
encoding: null # UTF-8, or what a byte-order mark says.
class_file: auto # One class name a line. auto looks for class.txt and the like; null does not.
max_length: null # Tokens. The model's limit, up to 512.
padding: longest # Or max_length: every batch as wide as that.
pad_multiple: 1 # 8 suits a GPU's tensor cores.
bucket: true # Texts of like length share a batch.
cache: auto # Or memory, disk or none.
cache_dir: null # $STOKER_CACHE, or the user's cache folder.
on_error: raise # Or skip.

sampler: ${sampler}
inputs: ${inputs}
