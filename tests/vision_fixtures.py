"""Tiny Hugging Face models for segmentation and detection, and the reference scores of boxes."""

from pathlib import Path

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def tiny_task_model(kind):
    """Save a model that knows two classes, and return its folder."""
    import transformers

    labels = {"id2label": {0: "cat", 1: "Square"}, "label2id": {"cat": 0, "Square": 1}}
    if kind == "segformer":
        sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4}
        config = transformers.SegformerConfig(decoder_hidden_size=8, **sizes, **labels)
        model = transformers.SegformerForSemanticSegmentation(config)
    else:
        stages = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
        small = {"encoder_layers": 1, "decoder_layers": 2, "d_model": 16, "num_queries": 6}
        small |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16} | labels
        small |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
        if kind == "detr":
            backbone = transformers.ResNetConfig(out_features=["stage4"], **stages)
            config = transformers.DetrConfig(backbone_config=backbone, **small)
        else:
            backbone = transformers.RTDetrResNetConfig(out_indices=[2, 3, 4], **stages)
            small |= {"encoder_in_channels": [8] * 3, "decoder_in_channels": [16] * 3}
            config = transformers.RTDetrConfig(
                backbone_config=backbone, encoder_hidden_dim=16, **small
            )
        model = transformers.AutoModelForObjectDetection.from_config(config)
        # With the usual tiny weights, all queries would tie.
        for weight in model.parameters():
            weight.data += 0.2 * torch.randn(
                weight.shape, generator=torch.Generator().manual_seed(0)
            )
    processor = {
        "segformer": transformers.SegformerImageProcessor,
        "detr": transformers.DetrImageProcessor,
        "rt_detr": transformers.RTDetrImageProcessor,
    }[kind](image_mean=[0.25, 0.5, 0.75], do_normalize=True)
    for part in (model, processor):
        part.save_pretrained(kind)
    return Path(kind).absolute().as_posix()


def coco_scores(truth, results):
    """Return pycocotools' twelve scores of a results list, which start with mAP and mAP at 0.5."""
    boxes = [
        {"id": number, "iscrowd": 0, "area": box["bbox"][2] * box["bbox"][3]} | box
        for number, box in enumerate(truth["annotations"], 1)
    ]
    true = COCO()
    true.dataset = truth | {"annotations": boxes, "info": {}}
    true.createIndex()
    scorer = COCOeval(true, true.loadRes(results), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return scorer.stats
