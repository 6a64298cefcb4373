"""What benchmarks/tuning.py races against: tuning_peer.py JOB MODEL DATA EPOCHS BATCH_SIZE."""

import json
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from PIL import Image

_TOKENS_OF_PACKED_ROW = 1024  # About as many as eight conversations have.


def with_trl(name: str, data: Path, epochs: int, batch_size: int, packing: bool) -> None:
    """The adapters of finetune. TRL's bfloat16 and recomputation are off: both are slower here."""
    import datasets
    import trl

    with tempfile.TemporaryDirectory() as out:
        settings = trl.SFTConfig(
            out,
            num_train_epochs=epochs,
            per_device_train_batch_size=1 if packing else batch_size,
            packing=packing,
            max_length=_TOKENS_OF_PACKED_ROW,
            learning_rate=3e-4,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            report_to="none",
        )
        trainer = trl.SFTTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
            settings,
            train_dataset=datasets.Dataset.from_list(
                [json.loads(line) for line in data.read_text().splitlines()]
            ),
            peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        )
        trainer.train()
        trainer.model.merge_and_unload().save_pretrained(out)


def floor(name: str, data: Path, epochs: int, batch_size: int) -> None:
    """Prints the seconds of the frozen weights' products, in both directions, at the best rate."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    lines = [json.loads(line) for line in data.read_text().splitlines()]
    encode = partial(tokenizer.apply_chat_template, return_dict=False)
    rows = [tuple(encode(line["prompt"] + line["completion"])) for line in lines]
    prompts = [encode(line["prompt"], add_generation_prompt=True) for line in lines]
    labels = sum(map(len, rows)) - sum(map(len, prompts))
    distinct = sum(
        len({row[:end] for row in rows[first : first + batch_size] for end in range(1, len(row))})
        for first in range(0, len(rows), batch_size)
    )
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_config(config)
    layers = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
    products = 2 * epochs * (layers * distinct + model.lm_head.weight.numel() * labels)
    size = 1024
    square = torch.ones(size, size).numpy()
    print(products / size**3 * min(timeit.repeat(lambda: square @ square, number=1, repeat=20)))


def pictures(name: str, data: Path, epochs: int, batch_size: int) -> None:
    """A linear head on the frozen network, which runs in each epoch as it does under a Trainer."""
    paths, classes = sorted(data.glob("*/*")), sorted(path.name for path in data.iterdir())
    images = [Image.open(path).convert("RGB") for path in paths]
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    labels = torch.tensor([classes.index(path.parent.name) for path in paths])
    network = transformers.AutoModel.from_pretrained(name).requires_grad_(False).eval()
    head = torch.nn.Linear(network.config.hidden_size, len(classes))
    optimizer = torch.optim.AdamW(head.parameters())
    for _ in range(epochs):
        for batch in torch.randperm(len(paths)).split(batch_size):
            features = network(pixels.pixel_values[batch]).last_hidden_state[:, 0]
            torch.nn.functional.cross_entropy(head(features), labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    job, model_name, path, epoch_count, examples_in_batch = sys.argv[1:]
    arguments = (model_name, Path(path), int(epoch_count), int(examples_in_batch))
    if job.startswith("trl"):
        with_trl(*arguments, packing=job == "trl-packing")
    else:
        {"floor": floor, "pictures": pictures}[job](*arguments)
