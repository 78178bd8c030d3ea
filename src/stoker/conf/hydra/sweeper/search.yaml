# The settings of sweep=search.
n_trials: 20
params: null # Ranges by key, for a file of your own in conf/sweep.
