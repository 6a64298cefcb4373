"""The recipe of examples/transfer_learning.py in PyTorch, on the same batches.

PYTHONPATH=examples python benchmarks/transfer_peer.py
"""

import torch
import transfer_learning as example
from transformers import AutoModel, get_cosine_schedule_with_warmup


def main() -> None:
    torch.manual_seed(0)
    tokenizer = example.load_tokenizer()
    training, held_out = example.split(list(map(example.docstrings, example.PACKAGES)))
    # The ONNX file has no Dropout, so this stays in eval mode.
    network = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    head = torch.nn.Linear(network.config.hidden_size, len(example.PACKAGES))

    def scores(batch: example.Batch) -> torch.Tensor:
        inputs = {name: torch.from_numpy(batch[name]) for name in batch if name != "labels"}
        mask = inputs["attention_mask"][..., None]
        pooled = (network(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
        return torch.as_tensor(head(pooled))

    for stage, (epochs, rate, layers) in enumerate(example.STAGES, 1):
        chosen = [(name, weight, rate) for name, weight in head.named_parameters()]
        for name, weight in network.named_parameters():
            weight.requires_grad = any(pattern.strip("*") in name for pattern in layers)
            chosen += [(name, weight, rate * example.LAYERS_RATE_FACTOR)] * weight.requires_grad
        optimizer = torch.optim.AdamW(
            {
                "params": [weight],
                "lr": lr,
                "weight_decay": example.WEIGHT_DECAY * ("bias" not in name),
            }
            for name, weight, lr in chosen
        )
        steps = [b for epoch in range(epochs) for b in example.batches(tokenizer, training, epoch)]
        schedule = get_cosine_schedule_with_warmup(optimizer, len(steps) // 10, len(steps))
        for batch in steps:
            torch.nn.functional.cross_entropy(
                scores(batch), torch.from_numpy(batch["labels"])
            ).backward()
            torch.nn.utils.clip_grad_norm_([weight for _, weight, _ in chosen], 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        right = sum(
            (scores(batch).argmax(1).numpy() == batch["labels"]).sum()
            for batch in example.batches(tokenizer, held_out)
        )
        print(f"stage {stage}: held-out accuracy {right / len(held_out):.1%}")


if __name__ == "__main__":
    main()
