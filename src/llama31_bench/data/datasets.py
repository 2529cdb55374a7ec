"""Sequences of tokens from Megatron's `GPTDataset`: shuffled and blended for training, in order for validation."""

import hashlib
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split

from llama31_bench.atomic import staged
from llama31_bench.compat.megatron_datasets import UnshuffledDataset, open_documents, tokens_at
from llama31_bench.data.token_files import TokenFile


class TrainingSequences:
    """An endless stream that takes from its files in turn, as Megatron's blend does with equal weights.

    A file's first epoch is exactly Megatron's for the seed. Each later one is shuffled on its own, when it is
    reached, so neither the order nor the size of the index depends on how long the run is.
    """

    def __init__(self, files: list[TokenFile], sequence_length: int, seed: int, index_dir: Path) -> None:
        self._files = [_Epochs(file, sequence_length, seed, index_dir) for file in files]

    def __getitem__(self, position: int) -> np.ndarray:
        position, turn = divmod(position, len(self._files))
        return self._files[turn][position]


class ValidationSequences:
    def __init__(self, file: TokenFile, sequence_length: int, samples: int) -> None:
        self._dataset = _megatron_dataset(UnshuffledDataset, _open(file), sequence_length, 0, "", samples)

    def __getitem__(self, position: int) -> np.ndarray:
        return tokens_at(self._dataset, position)


def build_index(file: TokenFile, sequence_length: int, seed: int, index_dir: Path) -> Path:
    """Reads only the `.idx`. Megatron writes its cache in place, and would trust one that a crash left torn."""
    folder = _index_folder(file, sequence_length, seed, index_dir)
    if not folder.exists():
        try:
            with staged(folder) as partial:
                _megatron_dataset(GPTDataset, _open(file), sequence_length, seed, str(partial))
        except OSError:
            if not folder.exists():  # else another job built the same index meanwhile
                raise
    return folder


def _index_folder(file: TokenFile, sequence_length: int, seed: int, index_dir: Path) -> Path:
    """Megatron keys its cache by the path alone, and so would reuse an index after the data was prepared anew."""
    identity = f"{file.fingerprint}:{Path(f'{file.prefix}.idx').stat().st_mtime_ns // 10**9}:{sequence_length}"
    return index_dir / f"{Path(file.prefix).name}-seed{seed}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


class _Epochs:
    def __init__(self, file: TokenFile, sequence_length: int, seed: int, index_dir: Path) -> None:
        self._documents, self._sequence_length, self._seed = _open(file), sequence_length, seed
        cache = str(_index_folder(file, sequence_length, seed, index_dir))
        self._epochs = {0: _megatron_dataset(GPTDataset, self._documents, sequence_length, seed, cache)}
        self._length = len(self._epochs[0])
        self._lock = threading.Lock()

    def __getitem__(self, position: int) -> np.ndarray:
        epoch, position = divmod(position, self._length)
        with self._lock:
            if epoch not in self._epochs:
                seed = int(np.random.SeedSequence([self._seed, epoch]).generate_state(1)[0])
                self._epochs = {n: kept for n, kept in self._epochs.items() if n == 0 or abs(n - epoch) == 1}
                self._epochs[epoch] = _megatron_dataset(GPTDataset, self._documents, self._sequence_length, seed, "")
            dataset = self._epochs[epoch]
        return tokens_at(dataset, position)


def _open(file: TokenFile) -> IndexedDataset:
    documents = open_documents(file.prefix)
    for table in (documents.index.sequence_lengths, documents.index.sequence_pointers):
        table[::512].sum()  # the `.idx` stays mapped, so take its page faults now, off the clock
    return documents


def _megatron_dataset(
    kind: type[GPTDataset], documents: IndexedDataset, length: int, seed: int, cache: str, samples: int | None = None
) -> GPTDataset:
    """One epoch. An empty `cache` keeps the index in memory."""
    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=length,
        blend=(["tokens"], None),
        split="1,0,0",
        path_to_cache=cache,
        tokenizer=SimpleNamespace(vocab_size=None, unique_identifiers={}),  # it would only mark padding
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    return kind(documents, "tokens", np.arange(len(documents), dtype=np.int32), samples, Split.train, config)
