import math

import pytest

from tests.support.tagging import ImageSpec, make_background, tag_images


def get_top_terms(tags, count=1):
    return list(tags)[:count]


def test_neighbors_upweight_the_relevant_sentence():
    text = "A pizza on a tray. A zebra at a fence. A train in a tunnel."
    tags, _ = tag_images([ImageSpec(text, centroid_index=0), ImageSpec(text, centroid_index=1), *make_background()])
    assert (get_top_terms(tags[0]), get_top_terms(tags[1])) == (["zebra"], ["train"])
    assert tags[0]["fence"] > 3 * tags[0]["tunnel"]


def test_own_terms_outrank_neighbor_terms():
    tags, _ = tag_images(
        [ImageSpec("A lighthouse.", centroid_index=centroid_index) for centroid_index in (0, 9)]
        + make_background(6)
        + [ImageSpec("A zebra.", 5)] * 9
    )
    assert get_top_terms(tags[0]) == get_top_terms(tags[1]) == ["lighthouse"]


def test_textless_duplicate_inherits_terms_of_its_duplicates():
    duplicates = [ImageSpec("A lighthouse on a cliff.", 9, image_seed=1), *[ImageSpec(None, 9, image_seed=1)] * 3]
    tags, clustering = tag_images([*duplicates, ImageSpec(None, 9), *make_background()])
    assert set(get_top_terms(tags[1], 2)) == {"lighthouse", "cliff"}
    assert tags[0]["lighthouse"] > tags[1]["lighthouse"] > 2 * tags[4]["lighthouse"]
    assert len(set(clustering.unique_image_index[:4])) == 1


def test_repeated_logo_is_one_unique_image_and_keeps_recurring_terms():
    logos = [
        ImageSpec(
            None, 9, 1, f"{n}.html", paragraph=f"The {noun} is here.", markup={"alt": "Anchor" if n % 2 else None}
        )
        for n, noun in enumerate(["onion", "violin", "ladder", "saddle", "kettle"] * 40)
    ]
    tags, clustering = tag_images([*logos, *make_background(50)])
    assert len(clustering.labels) == 251
    assert get_top_terms(tags[1]) == ["anchor"]
    assert "anchor" in get_top_terms(tags[0], 2)


def test_phrases_and_hypernyms_in_corpus_become_tags():
    tags, _ = tag_images([ImageSpec("A man at a traffic light.", 8), ImageSpec("A person.", 9), *make_background()])
    assert tags[0]["traffic light"] > tags[0]["light"]
    assert tags[0]["man"] > tags[0]["person"] > tags[0]["man"] / 3
    assert "odd-toed ungulate" not in tags[2]


def test_linked_paragraph_is_used_unless_text_is_blocks():
    specs = [ImageSpec(page="a.html", paragraph="A lighthouse stands here.")]
    assert "lighthouse" in tag_images(specs)[0][0]
    assert tag_images(specs, text="blocks")[0] == [{}]


def test_site_stop_words_credits_and_medium_words_are_not_top_tags():
    nouns = ["onion", "violin", "ladder", "saddle", "kettle", "anchor", "candle", "barrel"]
    specs = [
        ImageSpec(
            f"A photo of a {noun} at Acme (credit: Jane Q. Smith/Getty)",
            centroid_index=index,
            page=f"https://acme.example/{index}",
            name=f"https://acme.example/zorb_{index}.jpg",
            title="Garden World",
        )
        for index, noun in enumerate(nouns)
    ]
    other_site_image = ImageSpec("A garden.", 9, page="https://other.example/")
    tags, _ = tag_images([*specs, other_site_image, *make_background()])
    for noun, image_tags in zip(nouns, tags, strict=False):
        assert get_top_terms(image_tags) == [noun]
        assert all(
            image_tags.get(word, 0) < image_tags[noun] / 4 for word in ("photo", "acme", "zorb", "garden", "jpg")
        )
        assert not image_tags.keys() & {"credit", "jane", "smith", "getty"}
    assert tags[8]["garden"] > 5 * max(image_tags.get("garden", 0) for image_tags in tags[:8])


def test_term_in_half_of_all_images_is_still_a_top_tag():
    tags, _ = tag_images([ImageSpec("A zebra in a field.", 0)] * 30 + [ImageSpec("A train in a tunnel.", 1)] * 30)
    assert "zebra" in get_top_terms(tags[0], 2)
    assert tags[0]["zebra"] > 0.3


def test_term_beyond_max_terms_still_tags_its_own_image(monkeypatch):
    for module in ("corpus", "clustering"):
        monkeypatch.setattr(f"gpulinks.tagging.{module}.MAX_TERMS", 4)
    tags, clustering = tag_images([ImageSpec("Betelgeuse.", 9), *make_background()])
    assert len(clustering.tagger.network.terms) == 4
    assert get_top_terms(tags[0]) == ["betelgeuse"]


@pytest.mark.parametrize("ranking", ["blend", "cluster", "own"])
@pytest.mark.parametrize(
    ("specs", "expected", "cluster_count"),
    [
        ([ImageSpec("A zebra.")], ["zebra"], 1),
        ([ImageSpec()], [], 1),
        ([ImageSpec(centroid_index=centroid_index) for centroid_index in (0, 0, 0, 1, 1, 1)], [], 2),
        ([ImageSpec("A zebra.", image_seed=1)] * 30, ["zebra"], 1),
    ],
)
def test_degenerate_corpora(specs, expected, cluster_count, ranking):
    tags, clustering = tag_images(specs, ranking=ranking)
    assert len(clustering.tagger.clusters) == cluster_count
    for image_tags in tags:
        assert get_top_terms(image_tags) == expected
        assert all(math.isfinite(score) and 0 < score <= 1 for score in image_tags.values())


def test_tags_are_sorted_and_truncated():
    tags, _ = tag_images(
        [ImageSpec("An onion, a violin, a ladder, a saddle and a kettle."), *make_background()], tags=3
    )
    assert len(tags[0]) == 3
    assert all(list(image_tags.values()) == sorted(image_tags.values(), reverse=True) for image_tags in tags)


def test_unrelated_images_contribute_no_terms_in_small_corpus():
    nouns = ["onion", "violin", "ladder", "saddle", "kettle", "anchor", "candle", "barrel"]
    tags, _ = tag_images([ImageSpec(f"A {noun}.", centroid_index) for centroid_index, noun in enumerate(nouns)])
    assert [list(image_tags) for image_tags in tags] == [[noun] for noun in nouns]


def test_tags_are_not_padded_with_near_zero_scores():
    tags, _ = tag_images([ImageSpec("A zebra.", 9), *make_background()])
    assert get_top_terms(tags[0]) == ["zebra"]
    assert all(score >= 0.03 for image_tags in tags for score in sorted(image_tags.values())[:-1])
