# @package data
# How to read a table of images or texts. Keys that are left null are found from the file.
label_column: null # A name, a number from 0, or a list of them.
id_column: null # What names a sample in predictions.
split_column: null # false passes over one that would be found.
group_column: null # What must not cross a split, such as a patient. false passes over one.
fold_column: null # The table's own folds. false passes over one that would be found.
feature_columns: null # A list of further columns that the network is given, such as [age,sex].
tag_separator: null # Divides a label into tags.
header: null # true or false.
delimiter: null # tab, comma, semicolon, pipe, space, or the mark itself.
quote: null # double, single or none.
sheet: null # Of a workbook: a name, or a number from 0.
encoding: null # UTF-8, or what a byte-order mark says.
on_error: raise # Or skip.
