from hypothesis import given, settings
from hypothesis import strategies as st

from gpulinks.io import urls


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*"/\\?#%:@.[a\0é", "..", "%2f", "file:", "http://", "input.invalid", "/~"])).map("".join)
)
def test_arbitrary_url_has_bounded_candidates_and_a_canonical_form(url):
    assert len(list(urls.iter_candidate_names(url, "/data/a.example/", "b/"))) < 100
    assert urls.canonicalize_url(url) == urls.canonicalize_url(url + "#fragment")
    assert isinstance(urls.get_display_name(url, "/data/", ""), str)
