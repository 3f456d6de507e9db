"""The columns that `vision.clip` adds to linked rows, and text encoding on a pixel backend."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpulinks.errors import TensorError
from gpulinks.model.pixel_requests import PixelBackend, PixelRequest
from gpulinks.settings import Settings
from gpulinks.tagging.pixel_tags import Embeddings, PixelTagger, TextEncoder
from gpulinks.vision.clip import tokenize_texts

EMBEDDING_COLUMN = "embedding"
"""Only in `work/linked/`."""


def create_text_encoder(backend: PixelBackend, model_name: str) -> TextEncoder:
    """Tokenize in this process, and encode each distinct text once on `backend`."""

    def encode_texts(texts: Sequence[str]) -> Embeddings:
        indexes = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        request = PixelRequest.from_tokens(tokenize_texts(model_name, list(indexes)))
        return backend.submit_request(request)()["embeddings"][[indexes[text] for text in texts]]

    return encode_texts


def append_clip_columns(linked_rows: pa.Table, images: Embeddings, encode_texts: TextEncoder) -> pa.Table:
    """Append `images` [N, E], and `clip_score`: their cosine with the linked paragraph or, without one, the caption."""
    texts = pc.coalesce(linked_rows["paragraph"], linked_rows["caption"])
    has_text, scores = texts.is_valid().to_numpy(), np.zeros(len(texts), np.float32)
    text_embeddings = encode_texts(texts.drop_null().to_pylist())
    scores[has_text] = np.einsum("ij,ij->i", images[has_text], text_embeddings, dtype=np.float32)
    if not (np.isfinite(images).all() and np.isfinite(scores).all()):
        raise TensorError("the model of vision.clip returned NaN or infinity")
    rows = linked_rows.append_column("clip_score", pa.array(scores, mask=~has_text))
    return rows.append_column(EMBEDDING_COLUMN, pa.FixedSizeListArray.from_arrays(images.ravel(), images.shape[1]))


def rerank_tags(
    tagger: PixelTagger,
    tags: pa.Array,
    tag_inputs: pa.Table,
    linked_rows: pa.Table,
    backend: PixelBackend,
    settings: Settings,
) -> pa.Array:
    """Apply `tagger` to the `tags` of `linked_rows`, which are the result of `append_clip_columns`."""
    encode_texts = create_text_encoder(backend, settings.vision.clip)
    return tagger.rerank_tags(tags, tag_inputs, read_embeddings(linked_rows), encode_texts, settings.tagging.tags)


def read_embeddings(linked_rows: pa.Table) -> Embeddings:
    """Return the `images` of `append_clip_columns`."""
    column = linked_rows[EMBEDDING_COLUMN].combine_chunks()
    return column.flatten().to_numpy().reshape(-1, column.type.list_size)
