# @package data
# The keys for reading a table of images or texts. Keys that are null are detected from the file.
label_column: null # A column's name or 0-based index, or a list of columns.
id_column: null # The column that identifies each sample in the predictions.
split_column: null # The column that names each sample's split. false turns detection off.
group_column: null # Samples of one group, such as a patient, stay in one split. false turns detection off.
fold_column: null # The column of cross-validation folds. false turns detection off.
feature_columns: null # Extra input columns for the network, such as [age,sex].
tag_separator: null # The separator between the labels in one cell, for multi-label classification.
header: null # Whether the first row has the column names: true or false.
delimiter: null # tab, comma, semicolon, pipe, space, or the character itself.
quote: null # double, single or none.
sheet: null # The name or 0-based index of an Excel sheet.
encoding: null # null uses the byte-order mark, or else UTF-8.
on_error: raise # skip lists unreadable samples and leaves them out.
