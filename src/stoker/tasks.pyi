from .runs.tasks.bench import run_bench as run_bench
from .runs.tasks.doctor import run_doctor as run_doctor
from .runs.tasks.evaluate import run_eval as run_eval
from .runs.tasks.export import run_export as run_export
from .runs.tasks.lr_find import run_lr_find as run_lr_find
from .runs.tasks.predict import run_predict as run_predict
from .runs.tasks.tune import run_tune as run_tune
