"""An encoder and its decoders train as one model, and go back into their files."""

import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers
from generated_sets import generate, refusal, take_steps
from model_runs import assert_close, run
from task_folders import exported, for_the_web

import onnxgrad
from onnxgrad.errors import Error

DECODERS = ["decoder_model", "decoder_model_merged", "decoder_with_past_model"]
LOSS = ["--no-cache", "--loss", "causal-lm", "--loss-input", "logits"]
FEEDS = {
    "input_ids": np.int64([[11, 12, 13, 14, 1], [15, 16, 1, 0, 0]]),
    "attention_mask": np.int64([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
    "decoder_input_ids": np.int64([[0, 20, 21, 1], [0, 22, 1, 0]]),
    "labels": np.int64([[-100, 20, 21, 1], [-100, 22, 1, -100]]),
}


def options(folder, decoders=DECODERS, suffix=""):
    return [*LOSS, "--other-files", *(folder / f"{name}{suffix}.onnx" for name in decoders)]


@pytest.mark.parametrize("decoder", DECODERS[:2])
def test_the_gradients_are_those_of_the_whole_network(decoder, tmp_path):
    folder = exported("t5")
    artifacts = generate(folder / "encoder_model.onnx", tmp_path, *options(folder, [decoder]))
    results = artifacts.run(FEEDS)

    model = transformers.T5ForConditionalGeneration.from_pretrained(f"{folder}-torch").eval()
    feeds = {name: torch.tensor(array) for name, array in FEEDS.items()}
    labels = feeds.pop("labels")[:, 1:]
    loss = torch.nn.functional.cross_entropy(model(**feeds).logits[:, :-1].mT, labels)
    loss.backward()
    assert_close(results["loss"], loss.item())
    expected = dict(model.named_parameters())  # The embedding that both halves read is there once.
    for entry in artifacts.manifest["parameters"]["trainable"]:
        name = (entry.get("original_name") or entry["name"]).partition("_merged")[0]
        gradient = results[f"{entry['name']}_grad"]
        parameter = expected.pop(name if name in expected else f"encoder.{name}")
        assert_close(gradient.T if entry.get("transposed") else gradient, parameter.grad, name=name)
    assert not expected


def scores_of_each_form(folder, suffix):
    """For the last token of the first example, also with the earlier ones in the cache."""

    def decode(name, tokens, feeds):
        return run(folder / f"{name}{suffix}.onnx", feeds | {"input_ids": tokens})

    first = {name: array[:1] for name, array in FEEDS.items()}
    states = run(folder / f"encoder_model{suffix}.onnx", first)["last_hidden_state"]
    context = {"encoder_hidden_states": states, "encoder_attention_mask": first["attention_mask"]}
    tokens = first["decoder_input_ids"]
    present = decode(DECODERS[0], tokens[:, :-1], context)
    context |= {name.replace("present", "past_key_values"): x for name, x in present.items()}
    outputs = [
        decode(name, tokens, context | {"use_cache_branch": [False]}) for name in DECODERS[:2]
    ]
    outputs += [
        decode(n, tokens[:, -1:], context | {"use_cache_branch": [True]}) for n in DECODERS[1:]
    ]
    return [output["logits"][0, -1] for output in outputs]


@pytest.mark.parametrize(
    ("trained", "suffix", "tolerance"),
    [
        ([], "", 1e-4),
        (["--lora", "all-linear"], "", 1e-4),
        (["--lora", "all-linear"], "_quantized", 0.1),
    ],
)
def test_every_file_gets_the_trained_weights(trained, suffix, tolerance, tmp_path):
    folder = for_the_web("t5", tmp_path / "source") / "onnx" if suffix else exported("t5")
    if not trained:  # This case has its weights in data files.
        folder = shutil.copytree(folder, tmp_path / "source")
        for path in sorted(folder.glob("*.onnx")):
            model = onnx.load(path)
            onnx.save(model, path, save_as_external_data=True, location=f"{path.name}_data")
    encoder = f"encoder_model{suffix}.onnx"
    artifacts = generate(folder / encoder, tmp_path, *options(folder, suffix=suffix), *trained)
    state, module, optimizer = artifacts.open()
    optimizer.set_learning_rate(0.01)
    take_steps(module, optimizer, FEEDS, 8)
    onnxgrad.export_model(artifacts.folder, tmp_path / "tuned" / encoder, state)

    expected = module.predict(**FEEDS)[0, -1]
    assert np.abs(scores_of_each_form(folder, suffix)[0] - expected).max() > 0.3 * expected.max()
    for scores in scores_of_each_form(tmp_path / "tuned", suffix):
        assert_close(scores, expected, tolerance)


def test_a_file_with_other_weights_is_refused_before_the_training(tmp_path):
    folder = shutil.copytree(exported("t5"), tmp_path / "source")
    artifacts = generate(folder / "encoder_model.onnx", tmp_path, *options(folder))
    with pytest.raises(Error, match="encoder_model.onnx|decoder_model"):
        onnxgrad.export_model(artifacts.folder, folder / "encoder_model.onnx")

    model = onnx.load(path := folder / "decoder_with_past_model.onnx")
    weight = next(t for t in model.graph.initializer if t.name.startswith("onnx::MatMul"))
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * 2).tobytes()
    onnx.save(model, path)
    assert "has other values" in refusal(folder / "encoder_model.onnx", tmp_path, *options(folder))
    with pytest.raises(Error, match="not the file that the artifacts were made from"):
        onnxgrad.export_model(artifacts.folder, tmp_path / "tuned" / "encoder_model.onnx")
