"""An encoder learns to give each picture a class: that of the folder in which it lies."""

import functools
import unicodedata
import warnings
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxgrad.errors import InvalidFileError
from onnxgrad.finetuning.classifying import Classifying, Labelled
from onnxgrad.finetuning.data import Data, entries_of
from onnxgrad.finetuning.loop import Batch
from onnxgrad.finetuning.pictures import PicturePreparation, is_picture
from onnxgrad.finetuning.shelf import Shelf, Shelved
from onnxgrad.finetuning.source import Kind, Source
from onnxgrad.finetuning.task import Recipe

_WITH_CLASS_TOKEN = {"vit", "deit", "dinov2", "dinov2_with_registers", "dinov3_vit"}
_WITH_CLASS_TOKEN |= {"clip_vision_model"}
_SPLITS = {"train", "test", "val", "valid", "validation"}
_PIXELS_OF_A_POSITION = 14 * 14
_MOST_FAULTS = 10


class ImageClasses(Classifying):
    name = "image-classes"
    model_kind = Kind.IMAGE_ENCODER
    options = ("classes",)
    head_name = "ImageClassification"
    recipe = Recipe(batch_size=16, learning_rate=3e-4, epochs=4, fewest_steps=30, layers=2)
    head_recipe = Recipe(batch_size=16, learning_rate=3e-3, epochs=10, fewest_steps=100)

    @functools.cached_property
    def _preparation(self) -> PicturePreparation:
        return PicturePreparation(self.source.folder)

    @functools.cached_property
    def _shelf(self) -> Shelf:
        return Shelf(self.settings.output)

    @classmethod
    def takes(cls, data: Data) -> bool:
        return data.path.is_dir() and any(
            next(_pictures_in(entry), None) for entry in entries_of(data.path) if entry.is_dir()
        )

    @classmethod
    def describe_data(cls) -> str:
        return "a folder with one folder of pictures for each class"

    @classmethod
    def answers_for(cls, source: Source) -> bool:
        return True

    def read_examples(self, data: Data) -> list[list[Labelled]]:
        entries = entries_of(data.path)
        folders = [entry for entry in entries if entry.is_dir()]
        if {folder.name.lower() for folder in folders} <= _SPLITS:
            raise InvalidFileError(
                f"the folders in {str(data.path)!r} are named as parts of a data set, not as "
                "classes. Give --data the one to train on, and --eval-data another."
            )
        if loose := [entry.name for entry in entries if entry.is_file() and is_picture(entry)]:
            message = f"{loose[0]!r} and other pictures outside the classes' folders are left out."
            warnings.warn(message, stacklevel=1)
        # Copies of a picture stay together, or the held-out ones would have been learnt.
        groups: dict[Shelved, list[Labelled]] = {}
        faults = []
        for folder in folders:
            if not (paths := list(_pictures_in(folder))):
                warnings.warn(f"{str(folder)!r} holds no picture, so it is no class.", stacklevel=1)
            label = unicodedata.normalize("NFC", folder.name)
            for path in paths:
                try:
                    picture = self._load(path)
                    groups.setdefault(picture, []).append(Labelled(picture, (label,)))
                except InvalidFileError as error:
                    faults.append(str(error))
                if len(faults) == _MOST_FAULTS:
                    raise InvalidFileError("\n".join(faults))
        if faults:
            raise InvalidFileError("\n".join(faults))
        if len(shapes := {picture.shape for picture in groups}) > 1:
            raise InvalidFileError("the model resizes no picture, so give all the same size.")
        [self._shape] = shapes
        return list(groups.values())

    def stratum(self, group: list[Labelled]) -> Hashable:
        return group[0].labels

    def head_options(self) -> dict[str, Any]:
        # All pictures have one size, and the number of features may follow from it.
        sizes = zip(self.source.outline.inputs["pixel_values"][1:], self._shape)
        options: dict[str, Any] = {
            "dim": {d: size for d, size in sizes if d and isinstance(d, str)}
        }
        name, dims = self.source.main_output
        if name != "logits":
            options["head_input"] = name
        if len(dims) != 2:
            has_class_token = self.source.config.get("model_type") in _WITH_CLASS_TOKEN
            options["pool"] = "first" if has_class_token else "mean"
        return options

    def inputs(self, examples: Sequence[Labelled]) -> Batch:
        pictures = [self._shelf.get(example.content) for example in examples]
        return {"pixel_values": self._preparation.as_input(pictures)}

    def length(self, example: Labelled) -> int:
        _, height, width = example.content.shape
        return max(int(height * width) // _PIXELS_OF_A_POSITION, 1)

    def answer(self, inputs: Sequence[str]) -> str:
        return self.likeliest(self._load(Path(name)) for name in inputs)

    def _load(self, path: Path) -> Shelved:
        return self._shelf.put(self._preparation.read(path))


def _pictures_in(folder: Path) -> Iterator[Path]:
    for entry in entries_of(folder):
        if entry.is_dir() and not entry.is_symlink():
            yield from _pictures_in(entry)
        elif is_picture(entry):
            yield entry
