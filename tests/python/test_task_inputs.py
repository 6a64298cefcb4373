"""How `finetune` reads tables, pictures and clips. The oracle for the last two is Transformers."""

import json

import numpy as np
import pytest
import soundfile
import transformers
from model_runs import assert_close
from PIL import Image

from onnxgrad.errors import InvalidFileError, ModelError
from onnxgrad.finetuning import metrics
from onnxgrad.finetuning.clips import ClipPreparation
from onnxgrad.finetuning.holding_out import split_off
from onnxgrad.finetuning.layers import in_last_layers
from onnxgrad.finetuning.pictures import PicturePreparation
from onnxgrad.finetuning.tables import Table

RECORDS = [{"text": 'a, "b"\nc', "label": "x"}, {"text": "größe; 2", "label": "y"}]
CSV = 'text,label\n"a, ""b""\nc",x\ngröße; 2,y\n'


def records_in(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Table(path, ["text", "label"]).convert(lambda record, _: record)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.json", json.dumps(RECORDS, indent=1)),
        ("d.json", "\ufeff" + json.dumps(RECORDS) + "\r\n"),
        ("d.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("d.csv", 'sep=;\nMy tickets\n\n Text ;LABEL;\n"a, ""b""\nc";x;\n;;\n"größe; 2";y;'),
        ("d.csv", ',text,label\n0,"a, ""b""\nc",x\n,text,label\n1,größe; 2,y\n'),
        ("d.tsv", 'label\ttext\nx\t"a, ""b""\nc"\ny\tgröße; 2\n'),
    ],
)
def test_each_form_of_a_table_gives_the_same_records(name, content, tmp_path):
    assert records_in(tmp_path / name, content) == RECORDS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("d.csv", CSV + "one, two,x\n", "line 5: a cell has no column"),
        ("d.csv", CSV + '"open,x\nmore,y\n', "line 5: no CSV"),
        ("d.csv", CSV.encode("cp1252"), "line 4: no UTF-8"),
        ("d.csv", "text,label,Text\na,b,c", "'text' twice"),
        ("d.csv", "text,label\n", "is empty"),
        ("d.json", '[\n{"text": "a"},\n{"text": }]', "line 3: no JSON"),
        ("d.json", '[{"text": "a"}', "no JSON"),
        ("d.json", '[{"text": "a"}]\n[{"text": "b"}]', "more follows"),
        ("d.xlsx", b"PK\x03\x04", "Save it as CSV"),
    ],
)
def test_a_bad_table_is_named(name, content, cause, tmp_path):
    with pytest.raises(InvalidFileError, match=cause):
        records_in(tmp_path / name, content)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def preparation(folder, **config):
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return PicturePreparation(folder)


SHARES = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("ViT", {"size": 24}),
        ("ViT", {"size": {"height": 20, "width": 30}, "do_normalize": False}),
        ("Siglip", {"size": {"height": 24, "width": 24}}),
        ("DeiT", {"size": 32, "crop_size": 27}),
        ("Beit", {"size": 24, "do_center_crop": False}),
        ("Bit", {"size": {"shortest_edge": 32}, "crop_size": {"height": 27, "width": 27}} | SHARES),
        ("CLIP", {"size": 24, "crop_size": 24} | SHARES),
        ("ConvNext", {"size": 28, "crop_pct": 0.875, "resample": 3} | SHARES),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("MobileNetV2", {"size": {"shortest_edge": 32}, "crop_size": 24}),
        ("MobileViT", {"size": 32, "crop_size": 24, "resample": 2}),
    ],
)
@pytest.mark.parametrize("size", [(61, 40), (33, 70)])
def test_pictures_are_prepared_as_transformers_does(family, config, size, tmp_path):
    ours = preparation(tmp_path, image_processor_type=f"{family}ImageProcessor", **config)
    noise(*size).save(tmp_path / "a.png")
    oracle = getattr(transformers, f"{family}ImageProcessorPil").from_pretrained(tmp_path)
    expected = oracle(noise(*size), return_tensors="np")["pixel_values"]
    assert_close(ours.as_input([ours.read(tmp_path / "a.png")]), expected, 1e-5)


def test_pictures_come_as_people_have_them(tmp_path):
    ours = preparation(tmp_path, feature_extractor_type="ViTFeatureExtractor", size=16)

    def read(image, **options):
        image.save(tmp_path / "a.png", **options)
        return ours.read(tmp_path / "a.png")

    grey = noise(30, 20).convert("L")
    expected, exif = read(grey.convert("RGB")), Image.Exif()
    exif[0x0112] = 6  # The orientation: to be turned clockwise.
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for found in [
        *map(read, (grey, deep, grey.convert("RGBA"), grey.convert("LA"), grey.convert("P")))
    ]:
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(read(grey.rotate(90, expand=True), exif=exif), expected)
    ink = Image.new("RGBA", grey.size)
    ink.putalpha(grey.point(lambda level: 255 - level))
    with pytest.warns(UserWarning, match="transparency"):
        np.testing.assert_array_equal(read(ink), expected)
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    with pytest.raises(InvalidFileError, match="a.png"):
        ours.read(tmp_path / "a.png")
    with pytest.raises(ModelError, match="LevitImageProcessor"):
        preparation(tmp_path, image_processor_type="LevitImageProcessor", size=16)


def chord(rate):
    time = np.arange(rate) / rate
    return np.hanning(rate) * (np.sin(2 * np.pi * 440 * time) + np.sin(2 * np.pi * 3000 * time)) / 4


@pytest.mark.parametrize("bands", [80, 128])
def test_clips_are_prepared_as_transformers_does(bands, tmp_path):
    oracle = transformers.WhisperFeatureExtractor(feature_size=bands)
    oracle.save_pretrained(tmp_path)
    ours, expected = ClipPreparation(tmp_path), oracle(chord(16000), sampling_rate=16000)
    stereo = np.stack([chord(44100) * 1.5, chord(44100) * 0.5], 1)
    soundfile.write(tmp_path / "a.wav", chord(16000), 16000, "FLOAT")
    soundfile.write(tmp_path / "b.flac", stereo, 44100, "PCM_24")
    # The oracle has the chord itself, which no resampler gives exactly.
    for name, tolerance in (("a.wav", 1e-4), ("b.flac", 1e-2)):
        found = ours.features(ours.read(tmp_path / name))
        assert_close(found, expected["input_features"][0], tolerance)
    soundfile.write(tmp_path / "long.wav", np.zeros(31 * 8000), 8000)
    with pytest.raises(ValueError, match="over 30 seconds"):
        ours.read(tmp_path / "long.wav")


def test_each_class_is_held_out_and_learnt():
    groups = [[label] for label in "a" * 50 + "b" * 3 + "c"]
    training, held_out = split_off(groups, None, 0, lambda group: group[0])
    assert sorted(held_out) == [*"aaaaab"] and set(training) == {*"abc"}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("in h.0.a h.0.b h.1.a h.1.b pool", "h.1.a h.1.b pool"),
        (
            "dec.block.0.layer.0 enc.block.0.layer.0 dec.block.0.layer.1",
            "dec.block.0.layer.0 dec.block.0.layer.1",
        ),
        ("stages.1.layers.0.conv stages.1.layers.1.layer.0.conv", "stages.1.layers.1.layer.0.conv"),
        ("up down", "down"),
    ],
)
def test_the_last_layer_is_found_by_the_names(names, expected):
    assert in_last_layers(names.split(), 1) == expected.split()


def test_the_metrics():
    assert metrics.word_error_rate(["A cat sat.", "on it"], ["a sat", "on the mat"]) == 3 / 5
    expected, found = ["B-X", "I-X", "O", "B-Y", "B-Y"], ["B-X", "I-X", "O", "B-Y", "I-Y"]
    assert metrics.entity_f1([expected], [found]) == 2 / (3 + 2)
