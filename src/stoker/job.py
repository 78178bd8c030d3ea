"""The entry point of a child process: one job of a sweep, or one rank of a run.

python -m stoker.job FILE [warm]
"""

if __name__ == "__main__":  # Spawned workers import this file too.
    import json
    import sys
    from pathlib import Path

    from stoker.tasks.children import end_with_parent

    end_with_parent()

    from stoker.config.plain import from_plain
    from stoker.tasks.run import exit_status, run_task
    from stoker.tasks.sweep import warm_up

    path = Path(sys.argv[1])
    cfg = from_plain(json.loads(path.read_bytes())["config"])
    is_warm_up = sys.argv[2:] == ["warm"]
    sys.exit(exit_status(lambda: warm_up(cfg) if is_warm_up else run_task(cfg, str(path.parent))))
