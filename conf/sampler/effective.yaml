# Draws by the effective number of each class's samples. Its code is yours to change.
_target_: stoker_project.data.longtail.EffectiveNumber
beta: 0.999 # Towards 1 the classes become equal, and towards 0 the samples do.
num_samples: null
