"""Prepares clips as Whisper's preprocessor_config.json says, with Transformers' results."""

from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from onnxgrad.errors import InvalidFileError
from onnxgrad.finetuning.source import read_json

_USUAL = {"sampling_rate": 16000, "chunk_length": 30, "n_fft": 400, "hop_length": 160}
_DECADES_KEPT = 8  # Below the loudest.


class ClipPreparation:
    def __init__(self, folder: Path) -> None:
        config = _USUAL | read_json(folder / "preprocessor_config.json")
        if "feature_size" not in config:
            raise InvalidFileError(
                f"no preprocessor_config.json in {str(folder)!r} tells how to prepare a clip. Copy "
                "it there from the model's page on the hub."
            )
        self._rate, self.most_seconds = config["sampling_rate"], config["chunk_length"]
        self._width, self._hop = config["n_fft"], config["hop_length"]
        self._filters = _mel_filters(config["feature_size"], self._width, self._rate)

    def read(self, path: Path) -> NDArray[np.float32]:
        """One channel, at the model's rate. Raises ValueError for a clip that it cannot hear."""
        if not path.is_file():
            raise ValueError(f"there is no file {str(path)!r}")
        try:
            with soundfile.SoundFile(path) as clip:
                rate = clip.samplerate
                most = rate * self.most_seconds
                samples = clip.read(most + 1, "float32", always_2d=True)
        except soundfile.SoundFileError as error:
            raise ValueError(
                f"{str(path)!r} cannot be read as a clip. Save it as WAV, FLAC, Ogg or MP3"
            ) from error
        if len(samples) > most:
            raise ValueError(
                f"{str(path)!r} lasts over {self.most_seconds} seconds, which is all that the "
                "model hears at once. Split it"
            )
        if not len(samples) or not np.isfinite(samples).all():
            raise ValueError(f"{str(path)!r} is empty or damaged")
        mono = samples.mean(1)
        return np.asarray(mono if rate == self._rate else soxr.resample(mono, rate, self._rate))

    def features(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """The logarithm of the mel spectrogram, as [bands, frames]."""
        whole = np.zeros(self._rate * self.most_seconds)
        whole[: len(samples)] = samples[: len(whole)]
        padded = np.pad(whole, self._width // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self._width)[:: self._hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self._width + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(self._filters @ power.T, 1e-10))
        return np.asarray((np.maximum(levels, levels.max() - _DECADES_KEPT) + 4) / 4, np.float32)


def _mel_filters(bands: int, width: int, rate: int) -> NDArray[Any]:
    """Slaney's: triangles of equal area, on a scale that is linear up to 1 kHz, which is 15 mel."""
    per_mel = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8000 / 1000) / per_mel, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * per_mel))
    frequencies = np.fft.rfftfreq(width, 1 / rate)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(frequencies, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners])
