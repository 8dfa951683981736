"""A small corpus in each format, a tokenizer for it, and MaxText's settings for a tiny model."""

import dataclasses
import json
import random
from pathlib import Path

import maxtext
import pyarrow
import pyarrow.parquet
import tokenizers
from array_record.python.array_record_module import ArrayRecordWriter
from maxtext.input_pipeline.protos import example_pb2

CONFIG = Path(maxtext.__file__).parent / "configs" / "decoupled_base_test.yml"
WORDS = [f"w{number}" for number in range(250)]

_TINY = {
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "run_name": "run",
    "enable_tensorboard": False,
    "monitor_step_time_deviation": False,
    "enable_gcp_step_deviation_metrics": False,
    "base_emb_dim": 16,
    "base_mlp_dim": 32,
    "base_num_decoder_layers": 1,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 8,
    "vocab_size": 256,
    "max_target_length": 128,
    "per_device_batch_size": 3,
    "dtype": "float32",
    "learning_rate": 0.01,
    "steps": 1000,
    "learning_rate_schedule_steps": 1000,
    "tokenizer_type": "huggingface",
    "enable_checkpointing": True,
    "checkpoint_period": 20,
    "eval_interval": 45,
    "eval_steps": 2,
    "eval_start_step": 1,  # whatever MaxText writes for step 0 empties the metrics file
}


@dataclasses.dataclass(frozen=True)
class Corpus:
    folder: Path

    def files(self, name, ending):
        return f"{self.folder}/{name}-*.{ending}"

    def hf(self, **settings):
        return {
            "dataset_type": "hf",
            "hf_path": "parquet",
            "hf_train_files": self.files("train", "parquet"),
            "hf_eval_files": self.files("eval", "parquet"),
            **settings,
        }

    def grain(self, file_type="arrayrecord", **settings):
        return {
            "dataset_type": "grain",
            "grain_file_type": file_type,
            "grain_train_files": self.files("train", file_type),
            "grain_eval_files": self.files("eval", file_type),
            **settings,
        }

    def arguments(self, output, settings):
        """What follows the trainer's name on the command line."""
        paths = {"base_output_directory": output, "tokenizer_path": self.folder / "tokenizer"}
        return [str(CONFIG), *(f"{k}={v}" for k, v in {**_TINY, **paths, **settings}.items())]


def write_corpus(folder):
    rng = random.Random(0)
    # Few files, since `datasets` sleeps for five seconds at the end of each shuffled one.
    for name, files, rows in [("train", 2, 3000), ("eval", 2, 400)]:
        for number in range(files):
            texts = [" ".join(rng.choices(WORDS, k=rng.randint(3, 24))) for _ in range(rows)]
            stem = folder / f"{name}-{number:02}"
            pyarrow.parquet.write_table(pyarrow.table({"text": texts}), f"{stem}.parquet")
            _write_array_record(f"{stem}.arrayrecord", texts)
    _write_tokenizer(folder / "tokenizer")
    corpus = Corpus(folder)
    mixture = {
        name: {"path": corpus.files(name, "arrayrecord"), "weight": weight}
        for name, weight in [("train", 3), ("eval", 1)]
    }
    (folder / "mixture.json").write_text(json.dumps(mixture))
    return corpus


def _write_array_record(path, texts):
    writer = ArrayRecordWriter(path, "group_size:1")
    for text in texts:
        example = example_pb2.Example()
        example.features.feature["text"].bytes_list.value.append(text.encode())
        writer.write(example.SerializeToString())
    writer.close()


def _write_tokenizer(folder):
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "unk", "bos", "eos")}
    vocabulary = {word: number for number, word in enumerate([*special.values(), *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
