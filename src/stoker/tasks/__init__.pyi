from .bench import run_bench as run_bench
from .doctor import run_doctor as run_doctor
from .evaluate import run_eval as run_eval
from .export import run_export as run_export
from .lr_find import run_lr_find as run_lr_find
from .predict import run_predict as run_predict
from .tune import run_tune as run_tune
