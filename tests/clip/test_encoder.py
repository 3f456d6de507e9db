import io
import json

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gpulinks.errors import GpulinksError
from gpulinks.io import clip_files
from gpulinks.io.clip_files import CropSpec
from gpulinks.io.image_decode import EncodedImage
from gpulinks.vision.clip import ClipEncoder, load_clip_encoder, tokenize_texts
from tests.support.clip import MODEL_NAME, PARAGRAPHS, run_clip

CPU = torch.device("cpu")


@given(st.integers(5, 70), st.integers(5, 70), st.sampled_from(["shortest", "squash"]))
def test_crop_equals_open_clip_transform(width, height, resize_mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    transform = open_clip.image_transform(32, False, (0, 0, 0), (1, 1, 1), resize_mode)
    crop = CropSpec(32, Image.Resampling.BICUBIC, resize_mode == "shortest").crop_image(image)
    assert np.array_equal(crop, (transform(image) * 255).round().numpy())


@pytest.mark.slow
def test_stored_embeddings_and_clip_scores_equal_open_clip(results, site):
    model = load_clip_encoder(MODEL_NAME, CPU)._model
    transform = open_clip.image_transform(224, False)
    rows, embeddings = list(results.images.rows()), results.embeddings()
    assert (type(embeddings), embeddings.dtype, embeddings.shape) == (np.memmap, np.float16, (10, 512))
    for row, embedding in zip(rows, embeddings, strict=True):
        if row["page"] == "inline.html":
            continue
        expected = model.encode_image(transform(Image.open(site / row["image"]))[None], normalize=True)[0]
        assert embedding == pytest.approx(expected.numpy(), abs=1e-3)
        text = row["paragraph"] or row["caption"]
        cosine = text and float(model.encode_text(open_clip.tokenize(text), normalize=True) @ expected)
        assert row["clip_score"] == (cosine and pytest.approx(cosine, abs=1e-3))


@pytest.mark.slow
def test_packed_texts_equal_open_clip():
    encoder = load_clip_encoder(MODEL_NAME, CPU)
    prompts = ["a photo of a dog.", "a photo of a dog.", "a photo of", "a photo of a traffic light"]
    for texts in (prompts, ["", "word " * 500, *PARAGRAPHS.values()][:8], ["one"]):
        expected = encoder._model.encode_text(open_clip.tokenize(texts), normalize=True)
        assert encoder.encode_texts(texts) == pytest.approx(expected.numpy(), abs=1e-3)
    assert encoder.encode_texts([]).shape == (0, 512)


@pytest.mark.slow
def test_large_jpeg_embedding_is_close_to_that_of_full_decoding(photographs):
    encoder, file = load_clip_encoder(MODEL_NAME, CPU), io.BytesIO()
    photographs["coffee"].resize((1500, 1000)).save(file, "JPEG")
    spec = encoder.files.crop_spec
    crops = [EncodedImage(file.getvalue()).decode_with_crop(160, spec)[1], spec.crop_image(Image.open(file))]
    actual, expected = encoder.encode_images(torch.from_numpy(np.stack(crops))).float()
    assert actual @ expected > 0.995


@pytest.fixture
def siglip_directory(tmp_path):
    """A tiny model with SigLIP's structure: a bidirectional text encoder, a tokenizer file and no cropping."""
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    text = {"context_length": 6, "vocab_size": 4, "width": 16, "heads": 1, "layers": 1, "no_causal_mask": True}
    text |= {"pool_type": "last", "hf_tokenizer_name": "unused", "tokenizer_kwargs": {"clean": "canonicalize"}}
    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16}
    config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text}
    save_file(open_clip.CustomTextCLIP(**config).state_dict(), tmp_path / clip_files.WEIGHTS_NAME)
    config = {"model_cfg": config | {"custom_text": True}, "preprocess_cfg": {"resize_mode": "squash"}}
    (tmp_path / clip_files.CONFIG_NAME).write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "a": 2, "cat": 3}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / clip_files.TOKENIZER_NAME))
    (tmp_path / clip_files.TOKENIZER_CONFIG_NAME).write_text('{"pad_token": "</s>"}')
    return tmp_path


def test_directory_with_tokenizer_file(siglip_directory):
    tokens = tokenize_texts(str(siglip_directory), ["A Cat!", "cat " * 9])
    assert tokens.tolist() == [[2, 3, 1, 1, 1, 1], [3] * 6]
    assert ClipEncoder(str(siglip_directory), CPU).encode_tokens(tokens).shape == (2, 8)


def test_duplicates_are_encoded_once_across_batches(siglip_directory):
    encoder, batch_sizes = ClipEncoder(str(siglip_directory), CPU), []
    encoder._model.visual.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output)))
    crops = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8)
    first, second = encoder.encode_images(crops[[0, 1, 0]]), encoder.encode_images(crops[[2, 1]])
    assert batch_sizes == [2, 1]
    assert torch.equal(first[[0, 1]], torch.stack([first[2], second[1]]))


@pytest.mark.parametrize("name", ["open_clip_config.json", "open_clip_model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("is_missing", [True, False])
def test_unusable_model_is_reported_before_any_work(siglip_directory, site, output_directory, name, is_missing):
    (siglip_directory / name).write_text("damaged")
    if is_missing:
        (siglip_directory / name).unlink()
    with pytest.raises(GpulinksError, match=f"vision.clip: .*{siglip_directory}"):
        run_clip(site, output_directory, [f"vision.clip={siglip_directory}"])
    assert not output_directory.exists()


def test_missing_directory_and_extra_are_reported_before_any_work(site, tmp_path, output_directory, monkeypatch):
    with pytest.raises(GpulinksError, match="is not a directory"):
        run_clip(site, output_directory, [f"vision.clip={tmp_path}/absent"])
    monkeypatch.setattr(clip_files, "find_spec", lambda name: None)
    with pytest.raises(GpulinksError, match=r"pip install 'gpulinks\[clip\]'"):
        run_clip(site, output_directory, [f"vision.clip={tmp_path}"])
    assert not output_directory.exists()
