"""An output of each task, as the float model might give it."""

import numpy as np


def pictures(rng, count=8, channels=3, side=32):
    """Smooth, from 0 to 1, with colours that rise together."""
    rows, columns = np.mgrid[:side, :side] / side
    waves = [np.sin(rng.uniform(3, 12) * rows + rng.uniform(3, 12) * columns + rng.uniform(0, 6)) for _ in range(count)]
    tints = rng.uniform(0.8, 1, (count, 1, channels, 1, 1))
    return (0.5 + 0.4 * tints * np.array(waves)[:, None, None]).astype(np.float32)


def regions(rng, count=12, side=48):
    """Classes for each pixel: background, an organ, and a lesion that covers 1% of the picture."""
    rows, columns = np.mgrid[:side, :side]
    distances = np.array([np.hypot(rows - y, columns - x) for y, x in rng.uniform(18, 30, (count, 2))])
    return ((distances < 16) * 1 + (distances < 3))[:, None]


def region_logits(rng, classes):
    logits = np.moveaxis(8 * np.eye(3)[classes] - 4, -1, 2)
    return (logits + 0.3 * rng.standard_normal(logits.shape)).astype(np.float32)


def sounds(rng, count=6):
    times = [np.arange(rng.integers(4000, 6000)) for _ in range(count)]
    return [(0.4 * np.sin(t * rng.uniform(0.1, 0.5)) + 0.05 * rng.standard_normal(len(t)))[None, None] for t in times]


def detections(rng, count=20):
    """Rows of corners, score and class, surest first."""
    tables = []
    for rows in rng.integers(3, 8, count):
        corners = np.arange(rows)[:, None] * 80 + rng.uniform(0, 20, (rows, 2))
        scores = np.sort(rng.uniform(0.25, 1, (rows, 1)), 0)[::-1]
        tables.append(np.hstack([corners, corners + 50, scores, rng.integers(0, 5, (rows, 1))]).astype(np.float32))
    return tables


def anchors(rng, count=12):
    """YOLOv8's head, in which two neighbouring anchors see each of three objects."""
    head = np.concatenate([rng.uniform(20, 600, (count, 1, 4, 200)), rng.uniform(0, 0.02, (count, 1, 6, 200))], 2)
    head[:, :, :4, 1:6:2] = head[:, :, :4, 0:6:2] + 0.5
    for picture in head:
        picture[0, 4 + rng.integers(6, size=3).repeat(2), range(6)] = rng.uniform(0.6, 0.95, 6)
    return head.astype(np.float32)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


CASES = {
    "confident logits": (lambda rng: 4 * rng.standard_normal((30, 1, 10)), {}, "classes"),
    "probabilities": (lambda rng: softmax(rng.standard_normal((30, 1, 10))), {}, "classes"),
    "pooled map": (lambda rng: 4 * rng.standard_normal((30, 1, 10, 1, 1)), {}, "classes"),
    "labelled": (lambda rng: rng.random((30, 1, 10)) + np.eye(10)[3], {"labels": [3] * 30}, "classes"),
    "tokens": (lambda rng: rng.standard_normal((8, 1, 12, 50)), {"name": "logits"}, "tokens"),
    "sigmoid": (lambda rng: rng.random((30, 1, 1)), {"op": "Sigmoid"}, "yes-no"),
    "unit rows": (lambda rng: np.sqrt(softmax(rng.standard_normal((30, 1, 64)))), {}, "embeddings"),
    "hidden states": (lambda rng: rng.standard_normal((8, 1, 5, 64)), {"name": "last_hidden_state"}, "embeddings"),
    "pair score": (
        lambda rng: rng.standard_normal((8, 1, 1)),
        {"name": "logits", "feeds": [{"input_ids": np.arange(n, n + 8)[None]} for n in range(8)]},
        "ranking",
    ),
    "one number": (lambda rng: 1013 + rng.standard_normal((30, 1, 1)), {}, "regression"),
    "three units": (lambda rng: np.array([20, 5, 1]) + rng.standard_normal((30, 1, 3)), {}, "regression"),
    "picture": (pictures, {}, "image"),
    "picture from -1 to 1": (lambda rng: 2 * pictures(rng) - 1, {}, "image"),
    "bytes, channels last": (lambda rng: np.moveaxis(255 * pictures(rng), 2, -1).astype(np.uint8), {}, "image"),
    "sound": (sounds, {}, "audio"),
    "regions": (lambda rng: region_logits(rng, regions(rng)), {}, "segmentation"),
    "regions, channels last": (lambda rng: np.moveaxis(region_logits(rng, regions(rng)), 2, -1), {}, "segmentation"),
    "mask": (lambda rng: np.clip(regions(rng)[:, None], 0.01, 0.99), {"op": "Sigmoid"}, "segmentation"),
    "map of classes": (lambda rng: regions(rng, 30), {"op": "ArgMax"}, "segmentation"),
    "suppressed": (detections, {"chosen_by": "NonMaxSuppression"}, "boxes"),
    "best few": (lambda rng: [table[None, :3] for table in detections(rng)], {"chosen_by": "TopK"}, "boxes"),
    "best classes": (lambda rng: rng.random((40, 1, 100)).argsort()[..., :5], {"op": "TopK"}, "shortlist"),
    "anchors last": (anchors, {}, "detection"),
    "anchors first": (lambda rng: np.insert(anchors(rng), 4, 1, axis=2).transpose(0, 1, 3, 2), {}, "detection"),
    "indices": (lambda rng: rng.integers(0, 9, (80, 4)), {}, "discrete"),
    "features": (lambda rng: rng.standard_normal((8, 1, 8, 20, 20)), {}, "tensor"),
}
