# Only the new head trains, on augmented samples. The rest keeps its weights and statistics.
_target_: stoker.training.Head
