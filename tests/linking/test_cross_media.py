import math

import numpy as np
import pytest
import torch

from gpulinks.linking.batch import LinkBatch
from gpulinks.linking.cross_media import mix_similarities
from gpulinks.linking.retrieval import RetrievalModel
from gpulinks.settings import Settings, load_settings
from gpulinks.text.analyzer import Analyzer
from tests.support.linking import (
    fit_and_link,
    fit_linker,
    make_batch,
    make_image,
    make_page,
    make_settings,
    make_site,
    make_themed_site,
)

# Four texts. "cat" is in three of them, "dog" in two, and "fish" and "bird" in one each.
PAGE = make_page(["cat cat dog", "cat fish", "bird"], [make_image(3, caption="dog", alt="cat"), make_image(0, "2.jpg")])
CAT_ITSF, DOG_ITSF, FISH_ITSF = math.log(4 / 3), math.log(4 / 2), math.log(4)


def test_equation_1_counts_within_the_page():
    batch = LinkBatch.from_inputs(*make_batch([make_page(["cat dog", "dog"], [make_image()]), PAGE]))
    weights = batch.compute_tf_itsf(batch.paragraphs).take(torch.tensor([2]))
    assert sorted(weights.values.tolist()) == pytest.approx(sorted([2 * CAT_ITSF, DOG_ITSF]))


def test_equation_3_is_the_score_at_lambda_1():
    links = fit_and_link([PAGE], method="paper", text_weight=1)
    first = (2 * CAT_ITSF**2 + DOG_ITSF**2) / (math.hypot(CAT_ITSF, DOG_ITSF) * math.hypot(2 * CAT_ITSF, DOG_ITSF))
    second = CAT_ITSF**2 / (math.hypot(CAT_ITSF, DOG_ITSF) * math.hypot(CAT_ITSF, FISH_ITSF))
    assert (links.paragraph_index[0], links.candidate_indexes[0].tolist()) == (0, [1, 2, -1])
    assert [links.score[0], *links.candidate_scores[0]] == pytest.approx([first, second, 0, 0])


def test_equation_2_mixes_by_lambda():
    text, products = torch.tensor(0.5), torch.tensor([0.4, 0.1])
    assert mix_similarities(text, products, make_settings().linking).item() == pytest.approx(0.6 * 0.5 + 0.4 * 0.2)
    single = make_settings(direction="single", text_weight=0.25).linking
    assert mix_similarities(text, products, single).item() == pytest.approx(0.25 * 0.5 + 0.75 * 0.4)


def test_paper_preset_has_best_published_settings():
    linking = load_settings("configs/paper.toml").linking
    assert (linking.method, linking.text_weight, linking.direction) == ("paper", 0.6, "dual")


def test_paper_method_ignores_position():
    linker = fit_linker(make_site("follows")[0], method="paper")
    follows, gallery = (linker.link_images(*make_batch(make_site(layout)[0])) for layout in ("follows", "gallery"))
    assert np.array_equal(follows.score, gallery.score)


@pytest.mark.parametrize("direction", ["single", "dual"])
def test_visual_measure_fitted_on_adjacent_paragraphs_links_gallery_images(direction):
    linker = fit_linker(*make_themed_site()[:2], method="paper", text_weight=0, direction=direction, categories=4)
    pages, histograms, gold_indexes, _ = make_themed_site(layout="gallery", seed=1)
    assert np.mean(linker.link_images(*make_batch(pages, histograms)).paragraph_index == gold_indexes) > 0.95


def test_retrieval_ranks_segment_with_query_theme_first():
    pages, histograms, gold_indexes, _ = make_themed_site()
    retrieval, analyzer = RetrievalModel(fit_linker(pages, histograms, categories=4)), Analyzer(Settings().text)
    segments = retrieval.encode_segments(analyzer.extract_link_terms([*pages[0].page.paragraphs, ""]))
    query = retrieval.encode_queries(analyzer.extract_link_terms(["unseen words"]), histograms[:1])
    image_to_text, text_to_image = (segments.media_factors * query.media_factors).sum(2).T
    scores = retrieval.compute_scores(np.zeros(5, np.float32), image_to_text, text_to_image)
    assert scores == pytest.approx(0.4 * np.sqrt(image_to_text * text_to_image))
    assert (scores.argmax(), scores[-1]) == (gold_indexes[0], 0)
    assert np.linalg.norm(query.weights) == pytest.approx(1)
