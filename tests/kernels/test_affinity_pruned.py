import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulinks_kernels.affinity import affinity_propagation, cpu, cpu_pruned, definition
from gpulinks_kernels.affinity.cpu_dense import DenseMessages
from gpulinks_kernels.affinity.cpu_pruned import AdaptiveMessages, PrunedMessages
from gpulinks_kernels.affinity.dense import DenseGraph
from tests.support.backends import call_with_threads, make_generator


def make_similarity(point_count, group_count=1):
    centers = 3 * torch.randn(group_count, 12, generator=make_generator(1))
    points = (
        torch.randn(point_count, 12, generator=make_generator())
        + centers[torch.arange(point_count) * group_count // point_count]
    )
    return -torch.cdist(points, points).square()


def assert_steps_match_definition(values, step_count, seed=0):
    edges = DenseGraph(values).get_edges()
    expected, actual = definition.create_messages(edges, 0.5, 1e4), AdaptiveMessages(edges, 0.5)
    for step in range(step_count):
        support, self_scores = torch.randint(-6, 3, (2, len(values)), generator=make_generator(seed + step)).float() * (
            1 + 2 * step
        )
        torch.testing.assert_close(
            actual.update_messages(support, self_scores),
            expected.update_messages(support, self_scores),
            atol=2e-3,
            rtol=1e-5,
        )
    return actual.messages


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(2, 300), st.sampled_from([3, 40, 500]), st.sampled_from([0, 0.3, 0.98]), st.integers(0, 99))
def test_steps_match_the_definition_with_ties_and_missing_edges(point_count, distinct_count, missing_fraction, seed):
    values = -torch.randint(distinct_count, (point_count, point_count), generator=make_generator(seed)).float()
    values[torch.rand(point_count, point_count, generator=make_generator(seed + 1)) < missing_fraction] = -torch.inf
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_pruned, "MAX_LISTED_FRACTION", 8)
        assert isinstance(assert_steps_match_definition(values, 20, seed), PrunedMessages)


def test_edge_list_overflow_falls_back_to_dense_with_same_result():
    values = -torch.rand(900, 900, generator=make_generator())
    assert isinstance(assert_steps_match_definition(values, 1), PrunedMessages)
    assert isinstance(assert_steps_match_definition(values, 25), DenseMessages)


@pytest.mark.parametrize("group_count", [1, 2, 25])
def test_pruning_changes_no_result(group_count, monkeypatch):
    similarity = make_similarity(cpu.MIN_PRUNED_POINTS + 101, group_count)
    pruned = [call_with_threads(thread_count, lambda: affinity_propagation(similarity)) for thread_count in (1, 3)]
    monkeypatch.setattr(cpu, "MIN_PRUNED_POINTS", torch.inf)
    unpruned = affinity_propagation(similarity)
    assert unpruned.converged
    for result in pruned:
        assert torch.equal(result.labels, unpruned.labels)
        assert result.iterations == unpruned.iterations


@pytest.mark.parametrize("excluded", [slice(10, 11), slice(10, 200), slice(10, 1200)])
def test_lowest_float_preference_excludes_exemplar_on_every_backend(excluded, monkeypatch):
    similarity = make_similarity(1250)
    preference = similarity.median().repeat(1250)
    preference[excluded] = torch.finfo(torch.float32).min
    pruned = affinity_propagation(similarity, preference=preference)
    assert pruned.converged
    assert (preference[pruned.exemplars] == preference.max()).all()
    monkeypatch.setattr(cpu, "MIN_PRUNED_POINTS", torch.inf)
    for backend in ("auto", "torch"):
        assert torch.equal(
            affinity_propagation(similarity, preference=preference, backend=backend).labels, pruned.labels
        )


def test_one_very_high_preference_does_not_raise_the_others():
    similarity = make_similarity(200)
    preference = similarity.median().repeat(200)
    counts = []
    for high_preference in (1.0, 1e9):
        preference[7] = high_preference
        exemplars = affinity_propagation(similarity, preference=preference).exemplars
        assert 7 in exemplars
        counts.append(len(exemplars))
    assert counts[0] == counts[1] < 40


def test_default_device_does_not_affect_result():
    similarity = make_similarity(1250)
    expected = affinity_propagation(similarity).labels
    with torch.device("meta"):
        assert torch.equal(call_with_threads(3, lambda: affinity_propagation(similarity)).labels, expected)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.sampled_from([0.25, 0.5, 0.75]), st.integers(0, 99))
def test_numba_self_messages_match_definition(point_count, damping, seed):
    preferences = -torch.randint(9, (point_count,), generator=make_generator(seed)).float()
    expected = definition.create_self_messages(preferences, damping)
    actual = cpu.create_self_messages(preferences, damping)
    for step in range(6):
        max_scores, positive_sums = torch.randint(5, (2, point_count), generator=make_generator(seed + step)).float()
        max_scores = torch.where(max_scores > 0, -3 * max_scores, -torch.inf)
        assert actual.update_messages(max_scores, positive_sums) == expected.update_messages(max_scores, positive_sums)
        for name in ("support", "self_scores", "is_exemplar"):
            torch.testing.assert_close(getattr(actual, name), getattr(expected, name))
