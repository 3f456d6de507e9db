import random
from dataclasses import astuple, replace

import numpy as np
import pytest
import safetensors.torch
from upath import UPath

from gpulinks.linking.linker import Linker
from tests.support.linking import (
    CPU,
    fit_and_link,
    fit_linker,
    make_batch,
    make_image,
    make_page,
    make_settings,
    make_site,
    make_text,
)

SHARED_SHA256 = "a" * 64
NOTICE = make_text(random.Random(9), 30)


def make_pages_with_shared_image(count, site="a"):
    rng = random.Random(site)
    return [
        make_page(
            [make_text(rng, 30) for _ in range(4)],
            [make_image(1, "top.jpg", sha256=SHARED_SHA256), make_image(3)],
            f"{index}.html",
            site,
        )
        for index in range(count)
    ]


@pytest.mark.parametrize(("page_count", "expected"), [(2, [0, 2]), (5, [-1, 2])])
def test_image_on_three_pages_or_more_is_template(page_count, expected):
    assert fit_and_link(make_pages_with_shared_image(page_count)).paragraph_index.tolist() == expected * page_count


def test_copies_and_translations_of_a_page_are_not_template():
    (page,) = make_pages_with_shared_image(1)
    translations = make_pages_with_shared_image(4)
    for translation, language in zip(translations, ("de", "fr", "es", "it"), strict=True):
        translation.page.language = language
    assert fit_and_link([page] * 4).paragraph_index.tolist() == [0, 2] * 4
    assert fit_and_link(translations).paragraph_index.tolist() == [0, 2] * 4


def test_recurring_block_is_neither_link_nor_candidate():
    rng = random.Random(0)
    pages = [make_page([make_text(rng, 30), NOTICE], [make_image(2)], f"{index}.html") for index in range(4)]
    links = fit_and_link(pages)
    assert links.paragraph_index.tolist() == [0] * 4
    assert (links.candidate_indexes == -1).all()


def test_template_of_one_site_does_not_affect_another():
    pages = [*make_pages_with_shared_image(5), *make_pages_with_shared_image(1, "b")]
    assert fit_and_link(pages).paragraph_index.tolist()[-4:] == [-1, 2, 0, 2]


@pytest.mark.parametrize("site", ["a", "moved"])
def test_saved_model_knows_template_on_a_single_page(tmp_path, site):
    pages = make_pages_with_shared_image(5)
    fit_linker(pages).save(UPath(tmp_path))
    links = Linker.load(UPath(tmp_path), make_settings(), CPU).link_images(*make_batch([replace(pages[0], site=site)]))
    assert links.paragraph_index.tolist() == [-1, 2]


def test_each_site_has_its_own_layout_prior():
    sites = {layout: make_site(layout, caption_probability=0.4, seed=len(layout)) for layout in ("follows", "precedes")}
    pages = [replace(page, site=layout) for layout, (site_pages, _) in sites.items() for page in site_pages]
    assert fit_and_link(pages).paragraph_index.tolist() == [index for _, indexes in sites.values() for index in indexes]


def test_model_without_site_tensors_uses_its_corpus_prior(tmp_path):
    pages, _ = make_site("precedes", caption_probability=0.4)
    linker, path = fit_linker(pages), tmp_path / "linker.safetensors"
    linker.save(UPath(tmp_path))
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(
        {key: tensors[key] for key in tensors if not key.startswith(("site_", "template_"))}, path
    )
    links = Linker.load(UPath(tmp_path), make_settings(), CPU).link_images(*make_batch(pages))
    for actual, expected in zip(astuple(links), astuple(linker.link_images(*make_batch(pages))), strict=True):
        np.testing.assert_array_equal(actual, expected)
