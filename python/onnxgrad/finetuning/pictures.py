"""Prepares pictures as a folder's preprocessor_config.json says, with Transformers' results."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from onnxgrad.errors import InvalidFileError, ModelError
from onnxgrad.finetuning.source import read_json

Pixels = NDArray[np.uint8]  # [channels, height, width]

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CROPS = {"do_center_crop": True, "crop_size": 224}
# What each family does where its config is silent. With "by_edge", a lone size is the shorter edge.
_FAMILIES: dict[str, dict[str, Any]] = {
    "ViT": _HALVES | {"resample": Image.Resampling.BILINEAR},
    "Siglip": _HALVES,
    "DeiT": _HALVES | _CROPS,
    "Beit": _HALVES | _CROPS,
    "DINOv3ViT": _IMAGENET | {"resample": Image.Resampling.BILINEAR},
    "Bit": _CROPS | {"by_edge": True},
    "CLIP": _CROPS | {"by_edge": True},
    "ConvNext": _HALVES | {"by_edge": True, "crop_pct": 224 / 256},
    "MobileNetV1": _HALVES | _CROPS | {"by_edge": True, "resample": Image.Resampling.BILINEAR},
    "MobileNetV2": _HALVES | _CROPS | {"by_edge": True, "resample": Image.Resampling.BILINEAR},
    "MobileViT": _CROPS | {"by_edge": True, "do_normalize": False, "do_flip_channel_order": True},
}
_USUAL = {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}
_USUAL |= {"resample": Image.Resampling.BICUBIC}
_MOST_ASPECT_RATIO = 200
_SMALLEST_UNCROPPED = 384  # From this size on, ConvNext's family does not keep the proportions.


class PicturePreparation:
    def __init__(self, folder: Path) -> None:
        stated = read_json(folder / "preprocessor_config.json") or _timms_config(folder)
        kind = stated.get("image_processor_type") or stated.get("feature_extractor_type")
        if not kind:
            raise InvalidFileError(
                f"no preprocessor_config.json in {str(folder)!r} tells how to prepare a picture. "
                "Copy it there from the model's page on the hub."
            )
        self._family = re.sub("(ImageProcessor|FeatureExtractor).*", "", kind)
        if self._family not in _FAMILIES:
            raise ModelError(
                f"the model's pictures are prepared by {kind}, and finetune knows only those of "
                f"{', '.join(_FAMILIES)}. Write a task of your own: see docs/finetuning.md."
            )
        given = {key: value for key, value in stated.items() if value is not None}
        self._config: dict[str, Any] = _USUAL | _FAMILIES[self._family] | given
        needed = ["size", *(["image_mean", "image_std"] if self._config["do_normalize"] else [])]
        if missing := [key for key in needed if key not in self._config]:
            raise InvalidFileError(f"the model's preprocessor_config.json lacks {missing[0]!r}.")

    def read(self, path: Path) -> Pixels:
        """Resized and cropped."""
        try:
            with Image.open(path) as stored:
                image = _as_rgb(ImageOps.exif_transpose(stored))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise InvalidFileError(
                f"{str(path)!r} cannot be read as a picture ({error}). Save it as JPEG or PNG, or "
                "remove it."
            ) from error
        if max(image.size) > _MOST_ASPECT_RATIO * min(image.size):
            raise InvalidFileError(f"{str(path)!r} is too narrow to be resized. Crop or remove it.")
        if self._config["do_resize"]:
            image = self._resized(image)
        if self._config.get("do_center_crop"):
            image = _middle(image, *_height_and_width(self._config["crop_size"]))
        return np.asarray(image).transpose(2, 0, 1)

    def as_input(self, pictures: Sequence[Pixels]) -> NDArray[np.float32]:
        config = self._config
        scale = np.full((3, 1, 1), config["rescale_factor"] if config["do_rescale"] else 1.0)
        shift = np.zeros((3, 1, 1))
        if config["do_normalize"]:
            mean, deviation = (np.reshape(config[key], (-1, 1, 1)) for key in _HALVES)
            scale, shift = scale / deviation, shift - mean / deviation
        values = np.stack(pictures) * scale.astype(np.float32)
        values += shift.astype(np.float32)
        return np.asarray(values[:, ::-1] if config.get("do_flip_channel_order") else values)

    def _resized(self, image: Image.Image) -> Image.Image:
        config, size = self._config, self._config["size"]
        edge = size.get("shortest_edge") if isinstance(size, dict) else None
        if isinstance(size, int) and config.get("by_edge"):
            edge = size
        crops = self._family == "ConvNext"
        if not edge or (crops and edge >= _SMALLEST_UNCROPPED):
            return image.resize(_height_and_width(edge or size)[::-1], config["resample"])
        if not crops and not config.get("do_center_crop"):
            raise ModelError("the model's pictures keep their proportions, so they form no batch.")
        short, (width, height) = int(edge / config["crop_pct"]) if crops else edge, image.size
        long = int(short * max(width, height) / min(width, height))
        image = image.resize(
            (short, long) if width <= height else (long, short), config["resample"]
        )
        return _middle(image, edge, edge) if crops else image


def is_picture(path: Path) -> bool:
    """By its name. Formats that Pillow lacks count, so that they are refused and not skipped."""
    known = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
    return path.suffix.lower() in (*known, ".ppm", ".pgm", ".heic", ".heif")


def _timms_config(folder: Path) -> dict[str, Any]:
    """timm keeps it in config.json. Empty unless the model is timm's, and takes a middle square."""
    stated = read_json(folder / "config.json").get("pretrained_cfg", {})
    if "input_size" not in stated or stated.get("crop_mode", "center") != "center":
        return {}
    edge = stated["input_size"][-1]
    return {
        "image_processor_type": "BitImageProcessor",
        "size": int(edge / stated.get("crop_pct", 0.875)),
        "crop_size": edge,
        "resample": Image.Resampling[stated.get("interpolation", "bicubic").upper()],
        "image_mean": stated.get("mean"),
        "image_std": stated.get("std"),
    }


def _as_rgb(image: Image.Image) -> Image.Image:
    """Drops the transparency, as the model's servers do, unless nothing else shows."""
    if image.mode.startswith("I;16"):  # Pillow would clip it to 8 bits.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    layers = np.asarray(image := image.convert("RGBA"))
    if (layers[..., :3] != layers[0, 0, :3]).any() or (layers[..., 3] == layers[0, 0, 3]).all():
        return image.convert("RGB")
    warnings.warn(
        "some pictures show only through their transparency, and are laid on white or black. Do "
        "the same to those that you serve.",
        stacklevel=1,
    )
    ground = "white" if layers[0, 0, :3].mean() < 128 else "black"
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image).convert("RGB")


def _height_and_width(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _middle(image: Image.Image, height: int, width: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
