"""Pretrained networks for segmentation and detection: a timm backbone, or a Hugging Face model."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import interpolate
from torchvision.ops import FeaturePyramidNetwork, box_convert

from stoker.core.hub import from_hub, load_model
from stoker.images.pretrained import downloading

# For each image, a dict of `boxes`, `labels` and, in predictions, `scores`.
Detections = list[dict[str, torch.Tensor]]


class Pyramid(nn.Module):
    """A feature pyramid network (FPN) on a convolutional timm backbone.

    Args:
        name: The name of the timm network.
        pretrained: If True, the backbone starts from its pretrained weights.
        width: The number of channels of each feature map.
        levels: The number of feature maps, which are the backbone's last ones.

    Example:
        >>> maps = Pyramid("resnet18", False, width=64, levels=3)(torch.rand(2, 3, 64, 64))
    """

    def __init__(self, name: str, pretrained: bool, width: int, levels: int) -> None:
        import timm

        super().__init__()
        last = tuple(range(-levels, 0))
        with downloading(name, pretrained):
            self.body = timm.create_model(name, pretrained, features_only=True, out_indices=last)
        depths, self.strides = self.body.feature_info.channels(), self.body.feature_info.reduction()
        self.fpn = FeaturePyramidNetwork(depths, width, norm_layer=nn.BatchNorm2d)
        self.out_channels = width

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the feature maps, from the finest to the coarsest."""
        maps = self.fpn({str(level): each for level, each in enumerate(self.body(images))})
        return {level: each.float() for level, each in maps.items()}


class _HuggingFaceNetwork(nn.Module):
    auto_class: str
    kind: str

    def __init__(
        self,
        classes: list[str],
        name: str,
        pretrained: bool = True,
        definition: str | None = None,
        width: int | None = None,
        image_size: Any = None,
    ) -> None:
        import transformers

        super().__init__()
        with from_hub(name, self.kind):
            if definition is None and not pretrained:
                config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
                definition = config.to_json_string(use_diff=False)
            auto_class = getattr(transformers, self.auto_class)
            self.model = load_model(auto_class, name, definition, classes, num_labels=len(classes))
        self.definition = self.model.config.to_json_string(use_diff=False)
        # Only the model's built-in loss would train an auxiliary head.
        self.model.auxiliary_head = None
        # `from_pretrained` returns the model in eval mode.
        self.train()


class HuggingFaceSegmenter(_HuggingFaceNetwork):
    """A Hugging Face semantic segmentation model, which returns logits for every pixel.

    Args:
        classes: The class names. A class keeps its pretrained weights if the model knows its name.
        name: The model's name on the hub, or its folder.
        pretrained: If False, only the model's architecture is used.
        definition: The model's config as a checkpoint stores it. Nothing is then downloaded.
        width: Unused. The config of the recipe has this key for its timm network.
        image_size: Unused, like `width`.

    Example:
        >>> network = HuggingFaceSegmenter(["road", "sky"], "nvidia/mit-b0")
    """

    auto_class, kind = "AutoModelForSemanticSegmentation", "a semantic segmentation model"

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits = self.model(pixel_values=images).logits
        return interpolate(logits.float(), images.shape[2:], mode="bilinear")


class HuggingFaceDetector(_HuggingFaceNetwork):
    """A Hugging Face detector of the DETR family, with the interface of torchvision's detectors.

    The arguments are those of `HuggingFaceSegmenter`. Labels count from 0.

    Example:
        >>> network = HuggingFaceDetector(["cat", "dog"], "facebook/detr-resnet-50").eval()
        >>> [found] = network(torch.rand(1, 3, 320, 320))
    """

    auto_class, kind = "AutoModelForObjectDetection", "an object detector"
    # These names are torchvision's. A model of this family needs no non-maximum suppression.
    score_thresh, nms_thresh, detections_per_img = 0.01, 1.0, 100

    def forward(self, images: torch.Tensor, targets: Detections | None = None) -> Any:
        """Return a dict of losses if `targets` are given, and otherwise the detections."""
        if targets is None:
            return [*map(self._select, *self.candidates(images))]
        labels = [
            {
                "class_labels": target["labels"],
                "boxes": box_convert(target["boxes"] / _sides(images), "xyxy", "cxcywh"),
            }
            for target in targets
        ]
        return {"loss": self.model(pixel_values=images, labels=labels).loss}

    def candidates(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the box of every query, and its score for each class."""
        output = self.model(pixel_values=images)
        logits, boxes = output.logits.float(), output.pred_boxes.float()
        if logits.shape[2] == self.model.config.num_labels:
            scores = logits.sigmoid()
        else:
            # The last output means "no object", and each query predicts only its best class.
            scores = logits.softmax(dim=2)[..., :-1]
            scores = scores * (scores == scores.amax(dim=2, keepdim=True))
        return box_convert(boxes, "cxcywh", "xyxy").clamp(0, 1) * _sides(images), scores

    def _select(self, boxes: torch.Tensor, scores: torch.Tensor) -> dict[str, torch.Tensor]:
        best, places = scores.flatten().topk(min(self.detections_per_img, scores.numel()))
        best, places = best[best > self.score_thresh], places[best > self.score_thresh]
        count = scores.shape[1]
        return {"boxes": boxes[places // count], "labels": places % count, "scores": best}


def _sides(images: torch.Tensor) -> torch.Tensor:
    height, width = images.shape[2:]
    return torch.tensor([width, height, width, height], device=images.device)
