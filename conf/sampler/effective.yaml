# Class-balanced sampling by the effective number of samples. It is an example of a custom sampler.
_target_: stoker_project.data.longtail.EffectiveNumber
beta: 0.999 # Near 1, all classes are equally likely. Near 0, all samples are equally likely.
num_samples: null
