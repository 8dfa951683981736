"""The user's code for two workloads whose records are JSON. No loader is imported here."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.corpora import write_array_record

FILES, RECORDS_A_FILE, CHUNK = 8, 5000, 256
_PARAGRAPHS = [part for text in topics.values() for part in text.split("\n\n") if part.strip()]


def write(folder: Path) -> None:
    rng = np.random.default_rng(0)

    def text(most: int) -> str:
        return " ".join(_PARAGRAPHS[i] for i in rng.integers(len(_PARAGRAPHS), size=most))

    for number in range(FILES):
        rows = range(number * RECORDS_A_FILE, (number + 1) * RECORDS_A_FILE)
        pages = ({"id": i, "text": text(1 + i % 5), "score": rng.random()} for i in rows)
        with gzip.open(folder / f"{number}.jsonl.gz", "wt", compresslevel=1) as file:
            file.writelines(json.dumps(page) + "\n" for page in pages)
        chats = ({"id": i, "prompt": text(1), "response": text(2), "task": i % 7} for i in rows)
        write_array_record(folder / f"{number}.chats", (json.dumps(c).encode() for c in chats))


def _tokens(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8).astype(np.int32)


# Compressed JSONL


def lines(path: str) -> Iterator[bytes]:
    with gzip.open(path) as file:
        yield from file


def is_good(page: dict[str, Any]) -> bool:
    return page["score"] > 0.2


def chunks(page: dict[str, Any]) -> list[dict[str, np.ndarray]]:
    tokens = _tokens(page["text"])
    return [{"tokens": tokens[at : at + CHUNK]} for at in range(0, len(tokens), CHUNK)]


# Fine-tuning


def with_template(chat: dict[str, Any]) -> dict[str, Any]:
    return {**chat, "prompt": f"<user>{chat['prompt']}<model>"}


def tokenized(chat: dict[str, Any]) -> dict[str, Any]:
    return {**chat, "prompt": _tokens(chat["prompt"]), "response": _tokens(chat["response"])}


def padded(chat: dict[str, Any], length: int) -> dict[str, Any]:
    joined = np.concatenate([chat["prompt"], chat["response"]])[: length + 1]
    tokens, steps = np.zeros(length + 1, np.int32), np.arange(length, dtype=np.int32)
    tokens[: len(joined)] = joined
    is_real = steps < len(joined) - 1
    return {
        "inputs": tokens[:-1],
        "targets": tokens[1:],
        "positions": steps,
        "attention_mask": is_real,
        "loss_weights": (is_real & (steps >= len(chat["prompt"]) - 1)).astype(np.float32),
        "meta": {"id": chat["id"], "task": chat["task"], "length": len(joined), "weight": 1.0},
    }
