"""The device server's protocol and recovery, on the CPU."""

import logging
import os
import threading

import numpy as np
import pytest
import torch
from upath import UPath

import gpulinks
from gpulinks.errors import GpulinksError, TooLargeError
from gpulinks.executors.channel import Channel, create_socket_pair
from gpulinks.executors.device_client import DeviceClient
from gpulinks.executors.device_server import DeviceServer
from gpulinks.model.pixel_backend import InferenceContext
from gpulinks.model.pixel_model import PixelModel
from gpulinks.model.pixel_requests import PixelRequest
from gpulinks.model.serialization import Plugins
from gpulinks.threads import run_concurrently
from gpulinks.vision.features import FeatureExtractor
from tests.support.runs import read_rows, run_pipeline

WITH_SERVER = ["run.device_server=true"]


def make_request(image_count, needs_histograms=False):
    pixels = np.random.default_rng(image_count).integers(0, 256, (image_count, 3, 160, 160), np.uint8)
    return PixelRequest({"pixels": pixels}, [None] * image_count, [None] * image_count, needs_histograms)


@pytest.fixture
def backends(reference_run):
    """A client of a server in this process, and the same model without a server."""
    settings = gpulinks.load(reference_run.output_directory).manifest.settings
    directory, thread_count = UPath(reference_run.output_directory / "model"), torch.get_num_threads()
    client_end, server_end = create_socket_pair()
    DeviceServer(lambda: InferenceContext(settings, "cpu", Plugins()), use_graphs=True).accept_connection(server_end)
    channel = Channel(client_end)
    yield (
        DeviceClient(channel, directory, lambda: None),
        PixelModel.load(directory, InferenceContext(settings, "cpu", Plugins())),
    )
    channel.close()
    torch.set_num_threads(thread_count)


def test_outputs_equal_in_process_outputs_in_any_collection_order(backends):
    client, model = backends
    requests = [make_request(count, count % 2 == 1) for count in (1, 8, 9, 30, 3)]
    results = [client.submit_request(request) for request in requests]
    for request, get_outputs in reversed(list(zip(requests, results, strict=True))):
        (expected,) = run_concurrently(lambda request=request: model.submit_request(request)())
        np.testing.assert_equal(get_outputs(), expected)
        assert ("histograms" in expected) == request.needs_histograms


def test_server_halves_its_batch_and_reports_failure_at_one_image(backends, monkeypatch):
    (client, model), extract, max_counts = backends, FeatureExtractor.__call__, [2]
    expected = model.submit_request(make_request(8))()

    def extract_with_limit(extractor, pixels, *arguments):
        if len(pixels) > max_counts[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return extract(extractor, pixels, *arguments)

    monkeypatch.setattr(FeatureExtractor, "__call__", extract_with_limit)
    np.testing.assert_allclose(client.submit_request(make_request(8))()["vectors"], expected["vectors"], atol=2e-3)
    max_counts[0] = 0
    with pytest.raises(TooLargeError, match="even with one image"):
        client.submit_request(make_request(2))()


@pytest.mark.slow
def test_killed_server_is_replaced_and_rows_are_unchanged(reference_run, output_directory, faults, caplog):
    faults.set_fault(4, "kill once", "serve")
    run_pipeline(reference_run.site, output_directory, WITH_SERVER, workers=2)
    assert read_rows(output_directory) == reference_run.rows
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.startswith("restarting the device server of cpu")


@pytest.mark.slow
def test_server_that_always_dies_aborts_run_without_skips(reference_run, output_directory, faults):
    faults.set_fault(0, "kill", "serve")
    with pytest.raises(GpulinksError, match="the device server keeps failing"):
        run_pipeline(reference_run.site, output_directory, WITH_SERVER, workers=1)
    run_pipeline(reference_run.site, output_directory)
    assert read_rows(output_directory) == reference_run.rows


def test_plugin_runs_in_the_calling_process(reference_run, output_directory):
    calls, lock = [], threading.Lock()

    def count_faces(images):
        with lock:
            calls.extend([os.getpid()] * len(images))
        return [0] * len(images)

    assert len(run_pipeline(reference_run.site, output_directory, workers=2, faces=count_faces)) == 80
    assert calls == [os.getpid()] * 80
