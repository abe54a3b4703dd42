"""A prepared loader is Accelerate's own to the loop, and resumes."""

import pytest


@pytest.mark.parametrize("ranks", [1, 2])
def test_batches_ends_optimizer_steps_and_trimmed_metrics_are_accelerates(job, ranks):
    for count, differences in job("loaders.differences_from_stock", ranks=ranks):
        assert count > 200
        assert differences == []


def test_ranks_with_their_own_seeds_see_every_sample_once_and_resume_at_any_batch(job):
    first, second = job("loaders.all_shuffled_epochs", ranks=2)
    for case in first:
        epochs = [a + b for a, b in zip(first[case], second[case], strict=True)]
        assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(32)), case
        assert epochs[0] != epochs[1], case


def test_the_seedable_sampler_keeps_its_order(job):
    for stock, ours in job("loaders.seedable_orders", ranks=2):
        assert stock == ours


def test_take_and_track_work_on_it(job):
    for found in job("loaders.taken_and_tracked", ranks=2):
        assert found["map"] == found["stream"] == ([False, False, True], 1, False, [1, 2, 3])


def test_a_loader_that_the_loop_has_left_no_longer_decides_the_end(job):
    assert job("loaders.ends_after_peeks") == [False, False, True]


def test_a_safeckpt_loader_keeps_its_seed_and_its_fingerprint_setting(job):
    first, second = job("loaders.kept_settings")
    assert first == second
    assert first[1] is None
