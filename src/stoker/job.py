"""The entry point of a child process: one job of a sweep, or one rank of a run.

python -m stoker.job FILE job|rank|warm|describe
"""

if __name__ == "__main__":  # Spawned workers import this file too.
    import json
    import sys
    from pathlib import Path

    from stoker.runs.children import end_with_parent

    end_with_parent()

    from stoker.config.plain import from_plain
    from stoker.runs.run import exit_status, import_libraries, run_job, run_rank
    from stoker.runs.sweep import describe_data, warm_up

    import_libraries()
    path, role = Path(sys.argv[1]), sys.argv[2]
    cfg = from_plain(json.loads(path.read_bytes())["config"])
    roles = {"job": run_job, "rank": run_rank, "warm": warm_up, "describe": describe_data}
    sys.exit(exit_status(lambda: roles[role](cfg), quiet=role == "rank"))
