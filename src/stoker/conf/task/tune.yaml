# Search for the fastest loader settings, and save them as loader=tuned.
_target_: stoker.tasks.run_tune
seconds: 60 # The approximate time limit. The search stops earlier if the result is clear.
name: tuned # Writes conf/loader/<name>.yaml in the current folder.
