"""The files of the open_clip model that `vision.clip` names, and its image preprocessing. Imports no torch."""

import json
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gpulinks.errors import MissingDependencyError, SettingsError

CONFIG_NAME = "open_clip_config.json"
WEIGHTS_NAME = "open_clip_model.safetensors"
TOKENIZER_NAME = "tokenizer.json"
TOKENIZER_CONFIG_NAME = "tokenizer_config.json"
_RESAMPLING = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}


@dataclass(frozen=True, slots=True)
class CropSpec:
    """The geometric part of open_clip's inference transform."""

    size: int
    resampling: Image.Resampling
    keeps_aspect: bool
    """True: resize the short side to `size` and crop the center. False: resize both sides."""

    def crop_image(self, image: Image.Image) -> NDArray[np.uint8]:
        """Return uint8 [3, size, size] for the RGB `image`."""
        size = self.size
        width, height = (int(size * side / min(image.size)) if self.keeps_aspect else size for side in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        resized = np.asarray(image.resize((width, height), self.resampling))
        return resized[top : top + size, left : left + size].transpose(2, 0, 1).copy()


@dataclass(frozen=True, slots=True)
class ClipFiles:
    directory: Path
    crop_spec: CropSpec
    dimensions: int
    context_length: int
    text_config: dict[str, Any]


@cache
def resolve_clip_files(name: str) -> ClipFiles:
    """Locate the model `name`, a directory or a Hugging Face Hub repository, and download the files that it lacks."""
    if missing := [package for package in ("open_clip", "tokenizers") if not find_spec(package)]:
        raise MissingDependencyError(f"vision.clip needs the package {missing[0]}: pip install 'gpulinks[clip]'")
    path = _resolve_file(name, CONFIG_NAME)
    try:
        config = json.loads(path.read_bytes())
        model, preprocessing = config["model_cfg"], config.get("preprocess_cfg", {})
        crop_spec = CropSpec(
            int(model["vision_cfg"].get("image_size", 224)),
            _RESAMPLING[preprocessing.get("interpolation", "bicubic")],
            {"shortest": True, "squash": False}[preprocessing.get("resize_mode", "shortest")],
        )
        text_config = model["text_cfg"]
        files = ClipFiles(
            path.parent, crop_spec, int(model["embed_dim"]), int(text_config.get("context_length", 77)), text_config
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SettingsError(f"vision.clip: {path} is damaged or unsupported: {error!r}") from error
    if text_config.get("hf_model_name"):
        raise SettingsError(f"vision.clip={name} is unsupported: its text encoder needs the transformers package")
    tokenizer_names = [TOKENIZER_NAME, TOKENIZER_CONFIG_NAME] if text_config.get("hf_tokenizer_name") else []
    for file_name in [*tokenizer_names, WEIGHTS_NAME]:
        _resolve_file(name, file_name, revision=path.parent.name)
    return files


def _resolve_file(name: str, file_name: str, revision: str | None = None) -> Path:
    """`revision` is the Hub commit to download from, so that all files are in one snapshot directory."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if (directory := Path(name).expanduser()).is_dir():
        if not (directory / file_name).is_file():
            raise SettingsError(f"vision.clip: the directory {name} has no {file_name}")
        return directory.absolute() / file_name
    repository = name.removeprefix("hf-hub:")
    try:
        # Prefer the cache: it needs no request, and the Hub may have newer weights than a model was fitted with.
        cached = try_to_load_from_cache(repository, file_name, revision=revision)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, file_name, revision=revision))
    except (OSError, ValueError) as error:
        raise MissingDependencyError(
            f"vision.clip={name} is not a directory, and its {file_name} can't be downloaded from the Hugging Face "
            f"Hub. Name an open_clip repository, or a directory that contains {CONFIG_NAME} and {WEIGHTS_NAME}"
        ) from error
