import json
import random
from dataclasses import astuple
from importlib.resources import files

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.linking import shortlist
from gpulinks.linking.linker import Linker
from gpulinks.linking.weights import LinkWeights
from tests.support.linking import (
    CPU,
    fit_and_link,
    fit_linker,
    make_article,
    make_batch,
    make_image,
    make_page,
    make_settings,
    make_site,
    make_text,
    make_themed_site,
)

METHODS = ["combined", "paper"]


def list_arrays(links):
    return [array for array in astuple(links) if array is not None]


def assert_links_equal(links, expected_arrays):
    for actual, expected in zip(list_arrays(links), expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_links_are_independent_of_batching(method):
    rng = random.Random(0)
    long_page = make_page(
        [make_text(rng, 20)] * 2 + [make_text(rng, 20) for _ in range(300)],
        [make_image(5), make_image(9, alt=make_text(rng, 9))],
    )
    pages = [
        *make_site("gallery", 6, caption_probability=0.6)[0],
        make_page([], [make_image()]),
        make_page(["cat"], []),
        long_page,
    ]
    pages += [
        make_page([make_text(rng, 9) for _ in range(count)], [make_image(count, alt=make_text(rng, 9))])
        for count in (200, 500)
    ]
    linker = fit_linker(pages, method=method)
    per_page_links = [list_arrays(linker.link_images(*make_batch([page]))) for page in pages]
    assert_links_equal(linker.link_images(*make_batch(pages)), map(np.concatenate, zip(*per_page_links, strict=True)))


@pytest.mark.parametrize("method", METHODS)
def test_fit_is_independent_of_page_order(method):
    pages, histograms, _, _ = make_themed_site()
    original_linker, reversed_linker = (
        fit_linker(pages, histograms, method=method),
        fit_linker(pages[::-1], histograms.view(-1, 2, 24).flip(0).flatten(0, 1), method=method),
    )
    assert_links_equal(
        original_linker.link_images(*make_batch(pages, histograms)),
        list_arrays(reversed_linker.link_images(*make_batch(pages, histograms))),
    )


@pytest.mark.parametrize("method", METHODS)
def test_save_and_load_preserve_links(tmp_path, method):
    pages, histograms, _, _ = make_themed_site()
    linker = fit_linker(pages, histograms, method=method)
    linker.save(UPath(tmp_path))
    loaded = Linker.load(UPath(tmp_path), make_settings(method=method), CPU)
    assert_links_equal(
        loaded.link_images(*make_batch(pages, histograms)),
        list_arrays(linker.link_images(*make_batch(pages, histograms))),
    )


def test_corrupt_file_raises_input_error_with_file_name(tmp_path):
    (tmp_path / "linker.safetensors").write_bytes(b"not tensors")
    with pytest.raises(InputError, match=r"linker\.safetensors is missing or damaged"):
        Linker.load(UPath(tmp_path), make_settings(), CPU)


def test_stored_keys_match_format_2(tmp_path):
    linker = fit_linker(*make_themed_site()[:2])
    linker.save(UPath(tmp_path))
    vocabulary, bottleneck, prior = linker.state.vocabulary, linker.state.bottleneck, linker.state.layout_priors
    scalars = [prior.strictness[-1], prior.side_uncertainty[-1], linker.state.visual_weight]
    expected = {
        "ids": vocabulary.term_ids,
        "rarity": vocabulary.idf,
        "topics": vocabulary.topic_basis,
        "visterm_category": bottleneck.visterm_category,
        "category_term": bottleneck.category_term,
        "term_category": bottleneck.term_category,
        "category_visterm": bottleneck.category_visterm,
        "habits": prior.fractions[-1],
        "site_keys": linker.state.sites.keys,
        "site_priors": prior.values[:-1],
        "template_keys": linker.state.sites.template_keys,
        "template_sites": linker.state.sites.template_sites,
        "numbers": torch.tensor(scalars, dtype=torch.float64),
    }
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "linker.safetensors"), expected, rtol=0, atol=0)


def test_weights_round_trip_through_stored_keys():
    stored = json.loads(files("gpulinks.linking").joinpath("weights.json").read_bytes())
    assert LinkWeights.load_pretrained().to_dict() == stored


TEXTS = st.lists(st.sampled_from(["cat", "dog", "the", "Figure 1", "fish:"]), max_size=4).map(" ".join)


@st.composite
def draw_small_page(draw):
    paragraphs = draw(st.lists(TEXTS, max_size=3))
    images = st.builds(make_image, st.integers(0, len(paragraphs)), caption=TEXTS, alt=TEXTS, decorative=st.booleans())
    return make_page(paragraphs, draw(st.lists(images, max_size=3)))


@settings(max_examples=60)
@given(st.lists(draw_small_page(), max_size=3), st.sampled_from(METHODS), st.booleans())
def test_tiny_and_empty_pages_give_valid_links(pages, method, one_to_one):
    links = fit_and_link(pages, method=method, one_to_one=one_to_one)
    paragraph_counts = np.array([len(page.page.paragraphs) for page in pages for _ in page.images], int)
    indexes = np.column_stack([links.paragraph_index, links.candidate_indexes])
    scores = np.column_stack([links.score, links.candidate_scores])
    assert ((indexes >= -1) & (indexes < paragraph_counts[:, None])).all()
    assert ((scores >= 0) & (scores <= 1)).all()
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in indexes)
    assert not links.score[paragraph_counts == 0].any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("alt", [None, "cat", "A red bicycle leans on a wall"])
def test_single_image_links_to_single_paragraph(method, alt):
    assert fit_and_link(
        [make_page(["The cat sleeps by the stove."], [make_image(1, alt=alt)])], method=method
    ).paragraph_index == [0]


@pytest.mark.parametrize("method", METHODS)
def test_one_to_one_maximizes_total_score(method):
    paragraphs = ["otter beaver badger river", "otter meadow", "engine piston"]
    images = [make_image(3, caption=text) for text in ("otter beaver", "otter beaver badger river", "engine piston")]
    pages = [make_page(paragraphs, images), make_page(["owl"], [make_image(1, alt="owl"), make_image(1)])]
    indexes = fit_and_link(pages, method=method, text_weight=1, one_to_one=True).paragraph_index.tolist()
    assert (indexes[:3], sorted(indexes[3:])) == ([1, 0, 2], [-1, 0])


def test_candidates_are_sorted_by_descending_score():
    links = fit_and_link(make_site("gallery")[0], candidates=9)
    scores = np.column_stack([links.score, links.candidate_scores])
    assert (np.diff(scores) <= 0).all()
    assert (scores.sum(1) <= 1 + 1e-6).all()
    assert (np.sort(np.column_stack([links.paragraph_index, links.candidate_indexes])) == np.arange(10)).all()


def test_fit_preserves_global_rng_state():
    state = torch.get_rng_state()
    fit_linker(make_site("follows", 5)[0])
    assert torch.equal(state, torch.get_rng_state())


def test_huge_page_pruning_matches_exhaustive_scoring(monkeypatch):
    rng = random.Random(0)
    texts = [make_text(rng, 20, high=400) for _ in range(400)]
    positions = [0, 400, *rng.sample(range(400), 150)]
    images = [
        make_image(position, f"{position}.jpg", caption=rng.choice([texts[position - 1], *texts[:2]]))
        for position in positions
    ]
    small_pages = make_site("follows", 2)[0]
    pages = [
        small_pages[0],
        make_page(texts, [*images, make_image(9), make_image(5, cited_by=[300])]),
        make_page(texts, [make_image(7)]),
        small_pages[1],
    ]
    linker = fit_linker(pages)
    expected = linker.link_images(*make_batch(pages))
    monkeypatch.setattr(shortlist, "HUGE_PAGE_THRESHOLD", 300)
    links = linker.link_images(*make_batch(pages))
    assert links.paragraph_index.tolist() == expected.paragraph_index.tolist()
    assert links.score == pytest.approx(expected.score, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_page_with_5000_images_and_paragraphs_is_linked(method):
    rng = random.Random(0)
    paragraphs = [make_text(rng, 20, high=30_000) for _ in range(5000)]
    images = [make_image(5000, f"{index}.jpg", alt=" ".join(text.split()[:5])) for index, text in enumerate(paragraphs)]
    small_page, gold_indexes = make_article(rng, "gallery")
    links = fit_and_link([make_page(paragraphs, images), small_page], method=method, text_weight=1)
    assert links.paragraph_index.tolist() == [*range(5000), *gold_indexes]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("method", METHODS)
def test_cuda_links_match_cpu_links(tmp_path, method):
    pages, gold_indexes = make_site("precedes")
    linker_settings, cuda = make_settings(method=method), torch.device("cuda")
    linker = Linker.fit([make_batch(pages)], linker_settings, cuda)
    linker.save(UPath(tmp_path))
    links = linker.link_images(*make_batch(pages))
    assert links.paragraph_index.tolist() == gold_indexes
    assert links.score == pytest.approx(
        Linker.load(UPath(tmp_path), linker_settings, CPU).link_images(*make_batch(pages)).score, abs=1e-4
    )


def test_unlinkable_text_is_not_analyzed():
    pages = [make_page(["A page of text alone"], []), make_page([], [make_image(caption="A tabby cat")], None)]
    inputs, _ = make_batch(pages)
    assert (len(inputs.paragraph_terms.ids), len(inputs.description_terms.ids)) == (0, 0)
    links_with_text_page = fit_and_link([*pages, make_page(["A tabby cat"], [make_image(1)])])
    assert_links_equal(fit_and_link(pages), [array[:1] for array in list_arrays(links_with_text_page)])
