import pytest

from gpulinks.report.digest import group_by_topic


def test_pages_are_grouped_by_terms_in_descending_size():
    pages = [["oven", "spoon"], ["star", "black hole", "hole"], ["oven", "kettle"], ["black hole", "hole"], ["oven"]]
    kitchen, sky = group_by_topic(pages)
    assert (list(kitchen.similarities), list(sky.similarities)) == ([0, 2, 4], [1, 3])
    assert (kitchen.terms[0], sky.terms) == ("oven", ["black hole", "star"])
    assert max(kitchen.similarities, key=kitchen.similarities.get) == 4


@pytest.mark.parametrize(("pages", "sizes"), [([[]], [1]), ([[], []], [1, 1]), ([["oven"]] * 3, [3])])
def test_grouping_of_empty_and_identical_pages(pages, sizes):
    groups = group_by_topic(pages)
    assert [len(group.similarities) for group in groups] == sizes
    assert all(0 <= cosine <= 1.001 for group in groups for cosine in group.similarities.values())
