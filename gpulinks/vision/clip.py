"""The image and text encoders of an open_clip model."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from gpulinks.devices import use_cpu_as_default_device
from gpulinks.errors import SettingsError
from gpulinks.io.clip_files import TOKENIZER_CONFIG_NAME, TOKENIZER_NAME, resolve_clip_files
from gpulinks.vision.encoder import get_network_batch_size
from gpulinks_kernels.fork import create_lock

Tokens = NDArray[np.int32]

# Longer texts are cut before tokenization, because their end is beyond the model's context.
_MAX_CHARACTERS_PER_TOKEN = 10
_PACKED_SEQUENCE_LENGTH = 256
_MAX_CACHED_IMAGES = 1 << 14


class ClipEncoder:
    """Computes in half precision on CUDA, and in single precision on the CPU, where half is slower. Thread-safe."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.files, self.device = name, resolve_clip_files(name), device
        import open_clip

        _load_tokenizer(name)
        self._dtype, precision = (torch.float16, "pure_fp16") if device.type == "cuda" else (torch.float32, "fp32")
        try:
            with torch.random.fork_rng(devices=[]), use_cpu_as_default_device():
                model = open_clip.create_model(
                    f"local-dir:{self.files.directory}", precision=precision, require_pretrained=True
                )
        except (RuntimeError, ValueError, TypeError, AssertionError, safetensors.SafetensorError) as error:
            detail = str(error).partition("\n")[0]
            raise SettingsError(f"vision.clip: open_clip can't load {self.files.directory}: {detail}") from error
        self._model = model.eval().requires_grad_(False).to(device)
        preprocessing = open_clip.get_model_preprocess_cfg(model)
        self._mean, self._std = (
            255 * torch.tensor(preprocessing[key], dtype=torch.float32, device=device)[:, None, None]
            for key in ("mean", "std")
        )
        self._is_causal = (
            type(model) is open_clip.CLIP
            and model.attn_mask is not None
            and model.text_pool_type == "argmax"
            and isinstance(model.text_projection, Tensor)
        )
        self._image_cache: dict[bytes, Tensor] = {}
        self._cache_lock = create_lock()

    def encode_images(self, crops: Tensor) -> Tensor:
        """uint8 [N, 3, S, S] -> float16 [N, E] with unit-norm rows. On CUDA it does not synchronize with the host."""
        crops = crops.to(self.device)
        if self.device.type == "cuda" or not len(crops):
            return self._map_batches(self._encode_crops, crops)
        # On the CPU, hashing takes a thousandth of the time of encoding, so duplicates are found across batches too.
        keys = [hashlib.sha256(crop).digest() for crop in crops.contiguous().numpy()]
        with self._cache_lock:
            embeddings = {key: self._image_cache[key] for key in keys if key in self._image_cache}
        new_rows = {key: row for row, key in enumerate(keys) if key not in embeddings}
        embeddings.update(
            zip(new_rows, self._map_batches(self._encode_crops, crops[[*new_rows.values()]]), strict=True)
        )
        with self._cache_lock:
            if len(self._image_cache) > _MAX_CACHED_IMAGES:
                self._image_cache.clear()
            self._image_cache.update(embeddings)
        return torch.stack([embeddings[key] for key in keys])

    def encode_tokens(self, tokens: Tokens) -> Tensor:
        """[N, context length] from `tokenize_texts` -> float16 [N, E] with unit-norm rows."""
        ids = torch.from_numpy(tokens).long()
        if self.device.type == "cuda" or not self._is_causal or not len(ids):
            return self._map_batches(self._model.encode_text, ids.to(self.device))
        lengths = ids.argmax(1) + 1
        prefix_length = min(int((ids == ids[0]).all(0).cumprod(0).sum()), int(lengths.min()) - 1)
        sizes = ((lengths - prefix_length).cumsum(0) // _PACKED_SEQUENCE_LENGTH).unique(return_counts=True)[1].tolist()
        return _to_embeddings([self._encode_packed(chunk, prefix_length) for chunk in ids.split(sizes)])

    def encode_texts(self, texts: Sequence[str]) -> NDArray[np.float16]:
        return self.encode_tokens(tokenize_texts(self.name, texts)).numpy(force=True)

    def _map_batches(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if not len(inputs):
            return torch.empty(0, self.files.dimensions, dtype=torch.float16, device=self.device)
        return _to_embeddings([function(batch) for batch in inputs.split(get_network_batch_size(self.device))])

    def _encode_crops(self, crops: Tensor) -> Tensor:
        return self._model.encode_image(((crops - self._mean) / self._std).to(self._dtype))

    def _encode_packed(self, ids: Tensor, prefix_length: int) -> Tensor:
        """`encode_text` on one sequence that has no padding, and only one copy of the prefix that all `ids` share.

        A causal encoder gives the same result that way, and a short prompt has 3 tokens instead of 77.
        """
        model, last_positions = self._model, ids.argmax(1)
        is_kept = torch.arange(ids.shape[1], device=ids.device) <= last_positions[:, None]
        is_kept[1:, :prefix_length] = False
        rows, positions = is_kept.nonzero(as_tuple=True)
        is_visible = (positions <= positions[:, None]) & ((rows == rows[:, None]) | (positions < prefix_length))
        inputs = model.token_embedding(ids[is_kept]) + model.positional_embedding[positions]
        outputs = model.transformer(inputs[None], attn_mask=is_visible.float().log())[0]
        return model.ln_final(outputs[positions == last_positions[rows]]) @ model.text_projection


def _to_embeddings(batches: list[Tensor]) -> Tensor:
    return normalize(torch.cat(batches).float()).half()


@lru_cache(maxsize=2)
def load_clip_encoder(name: str, device: torch.device) -> ClipEncoder:
    """Return the encoder for `vision.clip=name`. A process's runs, models and searches share it."""
    return ClipEncoder(name, device)


def tokenize_texts(name: str, texts: Sequence[str]) -> Tokens:
    """Return [N, context length] for the model `name`, without loading its weights."""
    context_length = resolve_clip_files(name).context_length
    texts = [text[: _MAX_CHARACTERS_PER_TOKEN * context_length].encode(errors="replace").decode() for text in texts]
    return np.asarray(_load_tokenizer(name)(texts), np.int32).reshape(-1, context_length)


@lru_cache(maxsize=2)
def _load_tokenizer(name: str) -> Callable[[list[str]], Any]:
    import open_clip
    from open_clip.tokenizer import get_clean_fn
    from tokenizers import Padding, Tokenizer, Truncation

    files = resolve_clip_files(name)
    if not files.text_config.get("hf_tokenizer_name"):
        return open_clip.get_tokenizer(f"local-dir:{files.directory}")
    # open_clip would load these files through transformers.
    try:
        tokenizer = Tokenizer.from_file(str(files.directory / TOKENIZER_NAME))
        pad_token = json.loads((files.directory / TOKENIZER_CONFIG_NAME).read_bytes())["pad_token"]
        pad_id = tokenizer.compile().token_to_id(pad_token if isinstance(pad_token, str) else pad_token["content"])
        if pad_id is None:
            raise KeyError(pad_token)
    except Exception as error:  # `Tokenizer` raises no narrower type.
        raise SettingsError(f"vision.clip: the tokenizer in {files.directory} is damaged: {error!r}") from error
    tokenizer.truncation = Truncation(max_length=files.context_length)
    tokenizer.padding = Padding(length=files.context_length, pad_id=pad_id)
    compiled = tokenizer.compile()
    clean_text = get_clean_fn(files.text_config.get("tokenizer_kwargs", {}).get("clean", "whitespace"))
    return lambda texts: [compiled.encode(clean_text(text)).ids for text in texts]
