# Train only the head, on augmented samples. The backbone keeps its weights and its statistics.
_target_: stoker.training.Head
