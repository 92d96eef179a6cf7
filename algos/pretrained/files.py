"""A pretrained model's files. Only JSON and safetensors are ever downloaded or opened."""

import hashlib
import importlib
import json
import os
import re
import textwrap
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import TqdmWarning, tqdm

from ..engine.errors import ConfigError, require

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
WANTED = (
    *("config.json", "preprocessor_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"),
    *(WEIGHTS, INDEX, "model-*-of-*.safetensors"),
)
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")


class _LateBar(tqdm):
    """Shows only for a real download, and not while the cache is checked."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(delay=2, leave=False, disable=None)
        super().__init__(*args, **options)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ConfigError(
            f"Pretrained weights need the package {name}. Install the 'pretrained' extra, with "
            "pip install '.[pretrained]' in trainalgo's folder."
        ) from None


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    library = _library("safetensors")
    try:
        with library.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
    except (OSError, TypeError, library.SafetensorError) as error:
        raise ConfigError(
            f"{path} cannot be read as safetensors ({error}). Save or download it again."
        ) from error


class ModelFolder(NamedTuple):
    """`source` finds it again: a name on the Hub with its commit after an @, or the full path."""

    path: Path
    source: str

    def settings(self, name: str, needed: bool = True) -> Any:
        """The content of a JSON file; None if it is missing and not `needed`."""
        if not (file := self.path / name).is_file():
            require(not needed, f"{self.source} has no {name}. Name a complete model.")
            return None
        try:
            return json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"{file} cannot be read as JSON ({error}). Restore it.") from error

    def weight_files(self) -> list[Path]:
        if (self.path / WEIGHTS).is_file():
            return [self.path / WEIGHTS]
        require(
            (self.path / INDEX).is_file(),
            f"{self.source} has no {WEIGHTS}. Pickled weights, such as pytorch_model.bin, are "
            "never opened, since they can run code. If you trust them, save them as safetensors.",
        )
        shards = {Path(name).name for name in self.settings(INDEX)["weight_map"].values()}
        return [self.path / name for name in sorted(shards)]

    def tensors(self) -> tuple[dict[str, np.ndarray], str]:
        """The tensors by name, and the SHA-256 of their files end to end."""
        found, hasher = dict[str, np.ndarray](), hashlib.sha256()
        for path in self.weight_files():
            found |= read_safetensors(path)
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: hasher)
        return found, hasher.hexdigest()


def find_model(name: str | os.PathLike[str]) -> ModelFolder:
    """A folder of that name, or else the Hub's model, which is downloaded unless it is cached."""
    path = Path(name).expanduser()
    if os.fspath(name) and path.is_dir():
        return ModelFolder(path.absolute(), str(path.absolute()))
    require(
        not path.is_file(),
        f"{name} is a file. Name a folder with a config.json and a {WEIGHTS}. For the weights of a "
        "model of your own, use warm_start.",
    )
    require(
        isinstance(name, str) and HUB_NAME.fullmatch(name),
        f"{os.fspath(name)!r} is no folder, nor a name on the Hub such as facebook/dinov2-small.",
    )
    repository, _, revision = str(name).partition("@")
    # In a notebook, the Hub's import asks for widgets, which this bar does not use.
    with warnings.catch_warnings(action="ignore", category=TqdmWarning):
        download = _library("huggingface_hub").snapshot_download
    errors = _library("huggingface_hub.errors")
    try:
        folder = download(
            repository, revision=revision or None, allow_patterns=WANTED, tqdm_class=_LateBar
        )
    except errors.GatedRepoError as error:
        raise ConfigError(
            f"{repository} is gated. Accept its terms on the Hub, and run hf auth login."
        ) from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise ConfigError(
            f"{name} is no folder here, and the Hub has no such model. Check the spelling; for a "
            "private one, run hf auth login."
        ) from error
    except Exception as error:  # the library passes on whatever its HTTP client raises
        cause = textwrap.shorten(re.split(r"\n|\. ", str(error.__cause__ or error).strip())[0], 160)
        raise ConfigError(
            f"{name} is no folder here, is not in the Hub's cache, and cannot be downloaded "
            f"({cause}). Check the spelling and the network, or name a folder with its files."
        ) from error
    return ModelFolder(Path(folder), f"{repository}@{Path(folder).name}")
