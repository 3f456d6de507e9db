import threading
from itertools import count, islice

import pytest
import torch

from gpulinks.threads import map_in_threads, run_concurrently


def test_tasks_are_single_threaded_and_thread_count_is_restored():
    thread_count, observed_counts = torch.get_num_threads(), []
    assert run_concurrently(torch.get_num_threads, lambda: "second") == [1, "second"]
    new_thread = threading.Thread(target=lambda: observed_counts.append(torch.get_num_threads()))
    new_thread.start()
    new_thread.join()
    assert [torch.get_num_threads(), *observed_counts] == [thread_count, thread_count]


def test_results_are_ordered_and_prefetch_is_bounded():
    items = count()
    assert list(islice(map_in_threads(abs, items), 50)) == list(range(50))
    assert next(items) <= 50 + 2 * torch.get_num_threads()


def test_task_exception_propagates():
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda divisor: 1 / divisor, [2, 1, 0]))
