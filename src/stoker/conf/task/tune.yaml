# Search for the best loader settings, and write them as loader=tuned.
_target_: stoker.tasks.run_tune
seconds: 60 # About the most that it takes. It stops once the answer is clear.
name: tuned # Writes conf/loader/<name>.yaml in the current folder.
