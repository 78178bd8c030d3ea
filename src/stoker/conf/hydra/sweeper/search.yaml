# The settings of sweep=search.
n_trials: 20
params: null # The range of each key. Set this in your own file in conf/sweep.
