# Search for the best loader settings, and write them as loader=tuned.
_target_: stoker.tasks.tune.tune
seconds: 60 # At most. It stops once the answer is clear.
name: tuned # Writes conf/loader/<name>.yaml in the current folder.
