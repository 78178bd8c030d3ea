from . import fields as fields
from .core.errors import UserError as UserError
from .images.compile import compile as compile
from .loading.cached import cached as cached
from .loading.loader import DataLoader as DataLoader
from .loading.run_loader import loader as loader
from .readers.loaders import image_loader as image_loader
from .readers.loaders import text_loader as text_loader
from .runs.api import datamodule as datamodule
from .runs.api import load as load
from .runs.api import run as run
from .runs.training import training_run as training_run
from .samples.samples import Samples as Samples
from .training.batches import outputs_of as outputs_of
from .training.batches import targets_of as targets_of
from .training.datamodule import DataModule as DataModule
from .training.speed import SpeedMonitor as SpeedMonitor

__version__: str
