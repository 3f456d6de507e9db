import re

from gpulinks.pipeline.metrics import Progress


def test_bottleneck_is_largest_timer_of_longest_stage():
    progress = Progress(show_progress=False)
    for name, description, seconds in [("fit", "fitting the model", 5), ("extract", "reading and linking", 4)]:
        with progress.measure_stage(name, description):
            progress.stage_timings.add_seconds({name: seconds})
    assert progress.describe_bottleneck() == "fit: fitting the model"
    progress.stage_timings.add_seconds({"extract": 4})
    progress.record_task_seconds("extract", {"parsing and decoding": 6, "image features": 2})
    assert progress.describe_bottleneck() == "extract: parsing and decoding (75% of it)"


def test_progress_shows_shard_count_image_count_and_remaining_time():
    progress = Progress(show_progress=False)
    with progress.measure_stage("extract", "reading and linking", 4):
        progress.record_shard(1500)
        line = progress._bar.format_line()
    assert re.fullmatch(r"reading and linking: 25% 1/4 shards \[[\d:]+<[\d:]+, 1,500 images \([\d,]+/s\)\]", line)
