import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulinks_kernels.bottleneck import Bottleneck, compute_cross_media_similarity, iter_page_products
from gpulinks_kernels.errors import TensorError
from tests.support.backends import to_sparse_rows

# Three images over two visterms and three segments over three terms, in categories 0, 0, 1, plus one ignored item each.
HISTOGRAMS = torch.tensor([[4.0, 0], [1, 2], [0, 7], [9, 9]])
SEGMENTS = torch.tensor([[2.0, 1, 0], [5, 0, 0], [0, 1, 3], [1, 1, 1]])
CATEGORIES = torch.tensor([0, 0, 1, -1])


def fit_bottleneck(device="cpu"):
    categories = CATEGORIES.to(device)
    return Bottleneck.fit(HISTOGRAMS.to(device), categories, to_sparse_rows(SEGMENTS.to(device)), categories, 2, 3)


def compute_products(bottleneck, histograms, segments):
    images, texts = bottleneck.project_images(histograms), bottleneck.project_segments(to_sparse_rows(segments))
    offsets = (torch.tensor([0, len(part)], device=part.device) for part in (images, texts))
    return torch.cat([values for _, values in iter_page_products(images, texts, *offsets)])


def test_equation_5_counts_items_not_occurrences():
    bottleneck = fit_bottleneck()
    assert bottleneck.visterm_category.tolist() == [[1, 0], [0.5, 0.5]]
    assert bottleneck.category_term.tolist() == [[1, 0.5, 0], [0, 1, 1]]
    assert bottleneck.term_category.tolist() == [[1, 0], [0.5, 0.5], [0, 1]]
    assert bottleneck.category_visterm.tolist() == [[1, 0.5], [0, 1]]


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_equations_6_to_8_match_precomputed_values(device):
    # The image (1, 2) has the categories (2, 1), hence the terms (2, 2, 1), of length 3.
    forward = (2 * 3 + 2 * 4) / (3 * 5)
    # The segment (3, 4, 0) has the categories (5, 2), hence the visterms (5, 4.5).
    backward = (5 * 1 + 4.5 * 2) / (math.hypot(5, 4.5) * math.sqrt(5))
    image, segment = torch.tensor([[1.0, 2]], device=device), torch.tensor([[3.0, 4, 0]], device=device)
    actual = compute_products(fit_bottleneck(device), image, segment)[0, 0]
    assert actual.tolist() == pytest.approx([forward, backward])
    assert compute_cross_media_similarity(actual).item() == pytest.approx(math.sqrt(forward * backward))
    assert compute_cross_media_similarity(actual, dual=False).item() == pytest.approx(forward)


@given(st.integers(0, 99), st.integers(1, 19), st.integers(1, 40), st.integers(1, 5))
def test_factored_products_match_full_matrices(seed, image_count, segment_count, category_count):
    generator = torch.Generator().manual_seed(seed)
    histograms = torch.randint(3, (7, image_count), generator=generator).float().T
    texts = torch.randint(2, (segment_count, 5), generator=generator).float()
    labels = [
        torch.randint(-1, category_count, (item_count,), generator=generator)
        for item_count in (image_count, segment_count)
    ]
    model = Bottleneck.fit(histograms, labels[0], to_sparse_rows(texts), labels[1], category_count, 5)
    normalize = torch.nn.functional.normalize
    forward = normalize(histograms @ model.visterm_category @ model.category_term) @ normalize(texts).T
    backward = normalize(histograms) @ normalize(texts @ model.term_category @ model.category_visterm).T
    torch.testing.assert_close(compute_products(model, histograms, texts).float(), torch.stack([forward, backward], 2))


def test_empty_input_gives_empty_projections():
    assert fit_bottleneck().project_images(torch.empty(0, 2)).shape == (0, 2, 2)
    assert fit_bottleneck().project_segments(to_sparse_rows(torch.empty(0, 3))).shape == (0, 2, 2)


@pytest.mark.parametrize(
    ("histograms", "segments", "message"),
    [
        (torch.ones(1, 3), SEGMENTS, r"shape \[images, 2\]"),
        (torch.tensor([[1, math.nan]]), SEGMENTS, "histograms must be finite"),
        (HISTOGRAMS, -SEGMENTS, "non-negative"),
        (HISTOGRAMS, torch.ones(1, 4), "from 0 to 2"),
    ],
)
def test_invalid_input_raises_tensor_error(histograms, segments, message):
    with pytest.raises(TensorError, match=message):
        compute_products(fit_bottleneck(), histograms, segments)


def test_invalid_offsets_raise_before_iteration():
    images = fit_bottleneck().project_images(HISTOGRAMS)
    with pytest.raises(TensorError, match="non-decreasing from 0 to 4"):
        iter_page_products(images, images, torch.tensor([0, 3]), torch.tensor([0, 4]))
    with pytest.raises(TensorError, match="same number of pages"):
        iter_page_products(images, images, torch.tensor([0, 2, 4]), torch.tensor([0, 4]))
