"""Whisper learns to write what is said in a clip."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxgrad.errors import InvalidFileError, OptionError
from onnxgrad.finetuning import metrics
from onnxgrad.finetuning.clips import ClipPreparation
from onnxgrad.finetuning.data import Data, text_in
from onnxgrad.finetuning.loop import Batch
from onnxgrad.finetuning.serving import Arrays, Writer
from onnxgrad.finetuning.settings import Settings
from onnxgrad.finetuning.shelf import Shelf, Shelved
from onnxgrad.finetuning.source import Kind, Source
from onnxgrad.finetuning.tables import Record
from onnxgrad.finetuning.task import Recipe
from onnxgrad.finetuning.transducing import Transducing, Transduction

_TEXT_COLUMNS = ("text", "transcription", "sentence")
_CLIPS_TO_HEAR_THE_LANGUAGE = 5


class Speech(Transducing):
    name = "speech"
    model_kind = Kind.SPEECH
    columns = ("file_name", *_TEXT_COLUMNS)
    options = ("language",)
    recipe = Recipe(batch_size=4, learning_rate=1e-3, fewest_steps=40)

    def __init__(self, source: Source, settings: Settings) -> None:
        super().__init__(source, settings)
        self._preparation, self._shelf = ClipPreparation(source.folder), Shelf(settings.output)
        config = self.generation_config
        # Most of a step would be the encoder's. While that is frozen, it hears each clip once.
        self.recipe = dataclasses.replace(self.recipe, layers=config.get("decoder_layers"))
        # An English model has no tokens for the language and the task.
        is_multilingual = config.get("is_multilingual", config.get("vocab_size", 0) > 51864)
        known = config.get("lang_to_id", {}) if is_multilingual else {"<|en|>": None}
        self._languages: dict[str, int | None] = {key[2:-2]: token for key, token in known.items()}
        if not self._languages:
            raise InvalidFileError('the model\'s generation_config.json lacks its "lang_to_id".')
        self._language = (
            settings.language and settings.language.lower().replace("_", "-").split("-")[0]
        )
        if not is_multilingual:
            self._language = self._language or "en"
        if self._language and self._language not in self._languages:
            codes = ", ".join(sorted(self._languages))
            raise OptionError(f"--language {settings.language!r} is none of the model's: {codes}.")

    @classmethod
    def takes(cls, data: Data) -> bool:
        has_text = any(column in data.columns for column in _TEXT_COLUMNS)
        return data.form != "folders" and "file_name" in data.columns and has_text

    @classmethod
    def describe_data(cls) -> str:
        return "a folder of clips whose metadata.csv has file_name, and text or transcription"

    def read(self, data: Data) -> list[list[Transduction]]:
        key = next(column for column in _TEXT_COLUMNS if column in data.columns)
        folder = data.path if data.path.is_dir() else data.path.parent

        def clip_and_text(record: Record) -> tuple[Shelved, list[int], str]:
            # Whisper has learnt to begin with a space.
            tokens = self.tokenizer.encode(" " + text_in(record, key).strip())
            self.as_written([self.first_token] * len(self._prompt_for("en")), tokens)
            name = text_in(record, "file_name").strip().replace("\\", "/")
            return self._load(folder / name), tokens, name

        rows = data.convert(("file_name", key), clip_and_text)
        self._language = self._language or self._hear_language([clip for clip, _, _ in rows])
        prompt = self._prompt_for(self._language)
        return [
            [Transduction(clip, self.as_written(prompt, text), name)] for clip, text, name in rows
        ]

    def describe(self) -> dict[str, str]:
        return {"language": f"{self._language}{'' if self.settings.language else ', as heard'}"}

    def encoder_inputs(self, given: Sequence[Any]) -> Batch:
        return {"input_features": np.stack([self._shelf.get(clip) for clip in given])}

    def length(self, example: Transduction) -> int:
        # The encoder halves the frames, but its attention takes as much again.
        return int(example.given.shape[1]) + len(example.written.tokens)

    def prompt(self, writer: Writer, context: Arrays) -> list[int]:
        return self._prompt_for(self._language or self._likeliest_language(writer, context))

    def figures(self, expected: list[str], written: list[str]) -> dict[str, float]:
        return {"word error rate": metrics.word_error_rate(expected, written)}

    def answer(self, inputs: Sequence[str]) -> str:
        try:
            clips = [self._load(Path(name)) for name in inputs]
        except ValueError as error:
            raise InvalidFileError(f"{error}.") from error
        return "\n".join(self.write(self.source, clips))

    def _load(self, path: Path) -> Shelved:
        return self._shelf.put(self._preparation.features(self._preparation.read(path)))

    def _prompt_for(self, language: str) -> list[int]:
        token = self._languages.get(language)
        told = [] if token is None else [token, self.tokenizer.id_of("<|transcribe|>")]
        tokens = [self.first_token, *told, self.tokenizer.id_of("<|notimestamps|>")]
        if None in tokens:
            raise InvalidFileError("the model's tokenizer.json lacks Whisper's special tokens.")
        return [token for token in tokens if token is not None]

    def _likeliest_language(self, writer: Writer, context: Arrays) -> str:
        scores = writer.scores([self.first_token], context)[0]
        return max(self._languages, key=lambda code: scores[self._languages[code]])

    def _hear_language(self, clips: list[Shelved]) -> str:
        writer = Writer(self.source)
        some = clips[:: max(len(clips) // _CLIPS_TO_HEAR_THE_LANGUAGE, 1)]
        contexts = (writer.encode(self.encoder_inputs([clip])) for clip in some)
        heard = sorted({self._likeliest_language(writer, context) for context in contexts})
        if len(heard) > 1:
            raise OptionError(f"the clips sound like {' or '.join(heard)}. Give --language.")
        return heard[0]
