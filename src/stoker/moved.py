"""The `_target_`s that stored runs name, and that have moved since."""

from stoker.project import PACKAGE

# From a name below `stoker` to today's. A module's entry holds for every name in it that has no
# entry of its own.
MOVED = {
    "datamodules.arrays": "stoker.training",
    "datamodules.cifar": f"{PACKAGE}.data.images",
    "datamodules.custom": "stoker.training",
    "datamodules.images": f"{PACKAGE}.data.images",
    "datamodules.longtail": f"{PACKAGE}.data.longtail",
    "datamodules.text": f"{PACKAGE}.data.text",
    "datamodules.text_stream": f"{PACKAGE}.data.text",
    "examples.projectiles": f"{PACKAGE}.data.projectiles",
    "examples.regressor": f"{PACKAGE}.regressor",
    "models.cifar_resnet": f"{PACKAGE}.networks.images",
    "models.classifier": f"{PACKAGE}.module",
    "models.mlp": f"{PACKAGE}.networks.mlp",
    "models.optim": f"{PACKAGE}.optim",
    "models.pretrained": f"{PACKAGE}.networks.images",
    "models.pretrained.huggingface_inputs": "stoker.pretrained.huggingface_inputs",
    "models.pretrained.timm_inputs": "stoker.pretrained.timm_inputs",
    "models.pretrained.torchvision_inputs": "stoker.pretrained.torchvision_inputs",
    "models.text_scratch": f"{PACKAGE}.networks.text",
    "models.text_scratch.scratch_inputs": "stoker.text.scratch_inputs",
    "models.transformer": f"{PACKAGE}.networks.text",
    "models.transformer.transformer_inputs": "stoker.pretrained.transformer_inputs",
    "tasks.train": f"{PACKAGE}.train",
    "extras.dali.DaliEngine": "stoker.data.DaliEngine",
    "extras.hdf5.Reader": "stoker.readers.Hdf5Reader",
    "extras.lmdb.Reader": "stoker.readers.LmdbReader",
    "extras.webdataset.Reader": "stoker.readers.WebDatasetReader",
    "images.augment": "stoker.images",
    "images.crops": "stoker.images",
    "images.device": "stoker.images",
    "images.libraries": "stoker.images",
    "loading.balance": "stoker.loading",
    "loading.plan": "stoker.loading",
    "loading.settings": "stoker.loading",
    "pretrained.images": "stoker.pretrained",
    "pretrained.tokenizers": "stoker.pretrained",
    "tasks.bench.bench": "stoker.tasks.run_bench",
    "tasks.doctor.doctor": "stoker.tasks.run_doctor",
    "tasks.evaluate.evaluate": "stoker.tasks.run_eval",
    "tasks.export.export": "stoker.tasks.run_export",
    "tasks.lr_find.lr_find": "stoker.tasks.run_lr_find",
    "tasks.predict.predict": "stoker.tasks.run_predict",
    "tasks.tune.tune": "stoker.tasks.run_tune",
    "text.bpe": "stoker.text",
    "training.averaging": "stoker.training",
    "training.datamodule": "stoker.training",
    "training.early_stopping": "stoker.training",
    "training.finetune": "stoker.training",
    "training.probe": "stoker.training",
    "training.progressive": "stoker.training",
    "training.trackers.mlflow": "stoker.training.mlflow_logger",
    "training.trackers.wandb": "stoker.training.wandb_logger",
}


def current_name(target: str) -> str:
    """Today's name of a class or function. One that has not moved is returned as it is."""
    old = target.removeprefix("stoker.")
    module, _, name = old.rpartition(".")
    if old == target or (old not in MOVED and module not in MOVED):
        return target
    return MOVED.get(old) or f"{MOVED[module]}.{name}"
