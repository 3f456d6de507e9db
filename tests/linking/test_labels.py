import json

import numpy as np
import pytest

from gpulinks.errors import InputError
from gpulinks.linking.inputs import PageKeys
from gpulinks.linking.labels import Labels, read_labels
from tests.support.linking import fit_linker, make_batch, make_themed_site

PAGES = [
    PageKeys("a/1.html", ["a/img/x.jpg", "a/y.jpg"], ["Café, “open”.", "Second."], "", "en"),
    PageKeys("2.html", ["z.jpg"], ["Third."], "", "en"),
]
CSV = 'page,image,paragraph,category\na/1.html,img/x.jpg,,b\na/1.html,,"Café  ""open""",a\n2.html,,,b\n'


@pytest.mark.parametrize(
    "content",
    [CSV.encode(), CSV.encode("utf-8-sig"), CSV.encode("utf-16"), CSV.encode("cp1252"), CSV.replace(",", ";").encode()],
)
def test_labels_match_images_paragraphs_and_pages(tmp_path, content):
    (tmp_path / "labels.csv").write_bytes(content)
    assert read_labels(tmp_path / "labels.csv").find_category_ids(PAGES) == ([1, -1, 1], [0, -1, 1])


def test_categories_and_paragraphs_are_normalized(tmp_path):
    (tmp_path / "labels.csv").write_text(CSV.replace("é", "e\u0301").replace(",,,b", ",,,B."), "utf-8")
    assert read_labels(tmp_path / "labels.csv").find_category_ids(PAGES) == ([1, -1, 1], [0, -1, 1])


def test_ground_truth_with_category_column_is_valid_label_file(tmp_path):
    row = {"page": "a/1.html", "image": "y.jpg", "gold": ["Second."], "category": 0}
    (tmp_path / "gold.jsonl").write_text(json.dumps(row))
    assert read_labels(tmp_path / "gold.jsonl").find_category_ids(PAGES) == ([-1, 0, -1], [-1, 0, -1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,kind\nz.jpg,a\n", "category"),
        ("image,category\n", "contains no labels"),
        ("image,category\n,a\n", "line 2: `category` requires"),
        ('{"paragraph": 3, "category": "a"}', "must contain the paragraph's text"),
        ("image,category\nother.jpg,a\n", "no label in .* matches"),
    ],
)
def test_invalid_label_file_raises_input_error(tmp_path, content, message):
    (tmp_path / "labels").write_text(content)
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / "labels").find_category_ids(PAGES)


@pytest.mark.parametrize("method", ["combined", "paper"])
@pytest.mark.parametrize(("layout", "has_paragraph_labels"), [("gallery", True), ("follows", False)])
def test_labels_enable_linking_by_visual_features(method, layout, has_paragraph_labels):
    pages, histograms, gold_indexes, themes = make_themed_site(layout=layout)
    labels = Labels("test")
    page_images = [(page, image) for page in pages for image in page.images]
    for (page, image), index, theme in zip(page_images, gold_indexes, themes, strict=True):
        labels.add_label(str(theme), page.name, image.name, [page.page.paragraphs[index]] * has_paragraph_labels)
    linker = fit_linker(pages, histograms, labels, method=method)
    assert len(linker.state.bottleneck.category_term) == 4
    pages, histograms, gold_indexes, _ = make_themed_site(layout="gallery", seed=1)
    assert np.mean(linker.link_images(*make_batch(pages, histograms)).paragraph_index == gold_indexes) > 0.9
