import random

import numpy as np
import pytest

from tests.support.linking import (
    fit_and_link,
    fit_linker,
    make_article,
    make_batch,
    make_image,
    make_page,
    make_site,
    make_text,
    make_themed_site,
)


@pytest.fixture(scope="module")
def linker():
    """A linker fitted on pages in the `follows` layout."""
    return fit_linker(make_site("follows")[0])


def make_article_with_image(extra_image, seed=5):
    base_page, _ = make_article(random.Random(seed), "follows")
    return make_page(base_page.page.paragraphs, [*base_page.images, extra_image])


@pytest.mark.parametrize("layout", ["follows", "precedes"])
def test_layout_inferred_from_captioned_images_links_uncaptioned_images(layout):
    pages, gold_indexes = make_site(layout, caption_probability=0.4)
    links = fit_and_link(pages)
    assert links.paragraph_index.tolist() == gold_indexes
    assert links.score.min() > 0.7


def test_only_captioned_images_score_high_in_gallery():
    pages, gold_indexes = make_site("gallery", caption_probability=0.7)
    links = fit_and_link(pages)
    has_caption = np.array([image.markup.caption is not None for page in pages for image in page.images])
    assert (links.paragraph_index == gold_indexes)[has_caption].all()
    assert links.score[~has_caption].max() < 0.4 < links.score[has_caption].min()


@pytest.mark.parametrize("layout", ["precedes", "gallery"])
def test_page_evidence_overrides_corpus_layout_prior(linker, layout):
    pages, gold_indexes = make_site(layout, seed=1)
    assert np.mean(linker.link_images(*make_batch(pages)).paragraph_index == gold_indexes) > 0.95


def test_position_outweighs_single_alt_term_on_single_page():
    rng = random.Random(0)
    paragraphs = [make_text(rng, 30) for _ in range(12)]
    assert fit_and_link(
        [make_page(paragraphs, [make_image(3, alt=paragraphs[9].split()[0])])]
    ).paragraph_index.tolist() == [2]


def test_single_alt_term_links_gallery_image_on_single_page():
    rng = random.Random(0)
    paragraphs = [make_text(rng, 30) for _ in range(12)]
    images = [make_image(12, alt=paragraphs[index].split()[0]) for index in (9, 4)]
    assert fit_and_link([make_page(paragraphs, images)]).paragraph_index.tolist() == [9, 4]


def test_image_without_description_links_to_contiguous_paragraph():
    rng = random.Random(0)
    images = [
        make_image(0),
        make_image(2),
        make_image(5, words_before=3, heading_before=True),
        make_image(8, words_after=9),
    ]
    assert fit_and_link([make_page([make_text(rng, 30) for _ in range(10)], images)]).paragraph_index.tolist() == [
        0,
        1,
        5,
        7,
    ]


@pytest.mark.parametrize(
    "extra_image",
    [
        make_image(4, decorative=True),
        make_image(4, alt="Jane Doe", size=(80, 80), in_main_text=False),
        make_image(4, alt="Ten gadgets for your kitchen", in_main_text=False, links_elsewhere=True),
        make_image(4, alt="Buy cheap car insurance", size=(300, 250), links_elsewhere=True),
        make_image(
            4, caption="A glacier calves into a fjord in Greenland, watched by tourists from the deck of a ferry"
        ),
    ],
    ids=["ad", "avatar", "thumbnail", "unmarked ad", "unrelated caption"],
)
def test_irrelevant_image_is_unlinked(linker, extra_image):
    links = linker.link_images(*make_batch([make_article_with_image(extra_image)]))
    assert links.paragraph_index[-1] == -1
    assert links.score[-1] < 0.1 < 0.8 < links.score[:-1].min()


def test_matching_caption_outweighs_decorative_markup(linker):
    paragraph = make_article_with_image(make_image()).page.paragraphs[3]
    extra_image = make_image(4, decorative=True, caption=" ".join(paragraph.split()[:8]))
    assert linker.link_images(*make_batch([make_article_with_image(extra_image)])).paragraph_index[-1] == 3


@pytest.mark.parametrize("paragraph_count", [10, 300])
def test_citation_overrides_position_and_term_matches(linker, paragraph_count):
    rng = random.Random(0)
    texts = [make_text(rng, 30) for _ in range(paragraph_count)]
    texts[-1] += " as Figure 3 shows."
    texts[0] += " See Figure 31."
    images = [make_image(2, caption=f"Figure 3. {texts[1]}"), make_image(2, cited_by=[7])]
    links = linker.link_images(*make_batch([make_page(texts, images)]))
    assert links.paragraph_index.tolist() == [paragraph_count - 1, 7]
    assert links.score.min() > 0.9


def test_visual_weight_is_zero_for_uninformative_features():
    assert fit_linker(make_site("follows", 200, caption_probability=0.5)[0]).state.visual_weight == 0


def test_informative_features_link_gallery_images_without_descriptions():
    linker = fit_linker(*make_themed_site()[:2])
    pages, histograms, gold_indexes, _ = make_themed_site(layout="gallery", seed=1)
    assert np.mean(linker.link_images(*make_batch(pages, histograms)).paragraph_index == gold_indexes) > 0.9


def test_matching_alt_text_selects_either_adjacent_paragraph_on_single_page():
    rng = random.Random(0)
    paragraphs = [make_text(rng, 14) for _ in range(5)]
    first, second = (" ".join(paragraphs[index].split()[:3]) for index in (1, 3))
    assert fit_and_link(
        [make_page(paragraphs, [make_image(1, alt=first), make_image(4, alt=second)])]
    ).paragraph_index.tolist() == [1, 3]


@pytest.mark.parametrize(("layout", "position", "expected_index"), [("follows", 4, 3), ("precedes", 4, 4)])
def test_one_sided_corpus_prior_outweighs_single_alt_term(layout, position, expected_index):
    base_page, _ = make_article(random.Random(5), layout)
    opposite_paragraph = base_page.page.paragraphs[2 * position - 1 - expected_index]
    extra_image = make_image(position, alt=opposite_paragraph.split()[0])
    links = fit_linker(make_site(layout)[0]).link_images(
        *make_batch([make_page(base_page.page.paragraphs, [*base_page.images, extra_image])])
    )
    assert links.paragraph_index[-1] == expected_index
