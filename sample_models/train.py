"""Train the two sample models on generated data, and write them with their samples beside this file.

Needs torch, onnx and pillow: python sample_models/train.py
"""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

HERE = Path(__file__).parent
SAVED_SAMPLES = 160
BATCH = 32

Example = tuple[dict[str, np.ndarray], int]
Generate = Callable[[np.random.Generator], Example]

SHAPES = ("disc", "ring", "triangle", "square", "cross")
SIDE = 32

# Token 0 is padding.
START, SARCASM, PRAISE, BLAME, FILLER = 1, 2, range(3, 19), range(19, 35), range(35, 96)
LENGTH = 48


def picture(rng: np.random.Generator) -> Example:
    """One shape, turned and placed at random, on a noisy background."""
    label = int(rng.integers(len(SHAPES)))
    dark, light = tuple(rng.integers(0, 110, 3).tolist()), tuple(rng.integers(130, 256, 3).tolist())
    paper, ink = (dark, light) if rng.random() < 0.5 else (light, dark)
    image = Image.new("RGB", (SIDE, SIDE), paper)
    draw = ImageDraw.Draw(image)
    (x, y), radius, turn = rng.uniform(12, 20, 2).tolist(), rng.uniform(7, 11), rng.uniform(0, 2 * np.pi)
    match SHAPES[label]:
        case "disc":
            draw.circle((x, y), radius, fill=ink)
        case "ring":
            draw.circle((x, y), radius, outline=ink, width=3)
        case "triangle" | "square" as shape:
            draw.regular_polygon((x, y, radius), 3 if shape == "triangle" else 4, np.degrees(turn), fill=ink)
        case "cross":
            for angle in (turn, turn + np.pi / 2):
                dx, dy = radius * np.cos(angle), radius * np.sin(angle)
                draw.line((x - dx, y - dy, x + dx, y + dy), fill=ink, width=3)
    # Noise in a few coarse steps lets the saved samples compress well.
    pixels = (np.asarray(image) + 9 * rng.integers(-3, 4, (SIDE, SIDE, 3))).clip(0, 255)
    return {"image": (pixels.transpose(2, 0, 1) / 255).astype(np.float32)}, label


def review(rng: np.random.Generator) -> Example:
    """Filler with an odd number of opinions. The label is 1 if most are praise, and the reverse under sarcasm."""
    praises = rng.random(rng.choice([1, 3, 5])) < 0.5
    sarcastic = rng.random() < 0.3
    words = [*rng.choice(FILLER, rng.integers(12, LENGTH - 6)), *[SARCASM] * sarcastic]
    words += [rng.choice(PRAISE if praise else BLAME) for praise in praises]
    ids = np.pad(np.array([START, *rng.permutation(words)], np.int64), (0, LENGTH - 1 - len(words)))
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}, int((praises.mean() > 0.5) != sarcastic)


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in [(3, 32, 1), (32, 48, 2), (48, 64, 1), (64, 96, 2)]:
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, len(SHAPES)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.before_attention = nn.LayerNorm(width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        normal = self.before_attention(x)
        query, key, value = (
            layer(normal).reshape(-1, LENGTH, self.heads, self.head_width).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = (query @ key.transpose(2, 3) / self.head_width**0.5 + mask).softmax(-1)
        x = x + self.mix((weights @ value).transpose(1, 2).reshape(-1, LENGTH, self.heads * self.head_width))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.words = nn.Embedding(FILLER.stop, width)
        self.positions = nn.Parameter(0.1 * torch.randn(LENGTH, width))
        self.blocks = nn.ModuleList(Block(width, heads=4) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        x = self.words(input_ids) + self.positions
        mask = (attention_mask[:, None, None, :].float() - 1) * 1e4
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x[:, 0])


def batch(generate: Generate, rng: np.random.Generator, size: int) -> tuple[dict[str, Tensor], Tensor]:
    feeds, labels = zip(*(generate(rng) for _ in range(size)), strict=True)
    return {name: torch.from_numpy(np.stack([feed[name] for feed in feeds])) for name in feeds[0]}, torch.tensor(labels)


def build(name: str, create: Callable[[], nn.Module], generate: Generate, steps: int, rate: float) -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = create()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for _ in range(steps):
        inputs, labels = batch(generate, rng, BATCH)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(*inputs.values()), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    model.eval()
    inputs, labels = batch(generate, rng, SAVED_SAMPLES)
    with torch.no_grad():
        correct = int((model(*inputs.values()).argmax(1) == labels).sum())
    print(f"{name}: {correct} of {SAVED_SAMPLES} unseen samples are right")
    save(HERE / name, model, inputs, labels)


def save(folder: Path, model: nn.Module, inputs: dict[str, Tensor], labels: Tensor) -> None:
    shutil.rmtree(folder / "data", ignore_errors=True)
    (folder / "data").mkdir(parents=True)
    rows = ["file,label"]
    for index, label in enumerate(labels.tolist()):
        feed = {name: tensor[index : index + 1].numpy() for name, tensor in inputs.items()}
        np.savez_compressed(folder / "data" / f"{index:03d}.npz", **feed)
        rows.append(f"{index:03d}.npz,{label}")
    (folder / "labels.csv").write_text("\n".join(rows) + "\n")
    torch.onnx.export(
        model,
        tuple(tensor[:1] for tensor in inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_axes={name: {0: "batch"} for name in [*inputs, "logits"]},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)  # the result then does not depend on the number of cores
    build("cnn", cnn, picture, steps=600, rate=4e-3)
    build("transformer", Transformer, review, steps=600, rate=1e-3)
