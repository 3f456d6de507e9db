"""The CUDA code path gives the CPU's links: on the GPU if there is one, otherwise on a simulated device."""

import json
import subprocess
import sys

import pytest
import torch

import gpulinks
from tests.support.runs import ROOT, build_command, read_rows, write_site
from tests.support.simulate_cuda import run_simulated

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")]

SITE = ROOT / "examples/site"
# The `paper` preset without the two parts that need downloaded models.
PRESETS = {"default": (None, []), "paper": ("paper", ["text.tagger=lexicon", "vision.faces=off"])}
ANNOTATE = """
import json, pathlib, sys, gpulinks
model = gpulinks.Model.load(sys.argv[1], device="cuda")
assert model.visterms.centroids.is_cuda
print(json.dumps(list(model.annotate(sorted(pathlib.Path(sys.argv[2]).glob("*.html"))))))
"""
# Compares a server's graphs with eager calls. Its one synchronization, on an event, is not an operator.
SERVE = """
import logging, sys, numpy as np
from gpulinks.executors.channel import Channel, create_socket_pair
from gpulinks.executors.device_client import DeviceClient
from gpulinks.executors.device_server import DeviceServer
from gpulinks.model.pixel_backend import InferenceContext
from gpulinks.model.pixel_model import PixelModel
from gpulinks.model.pixel_requests import PixelRequest
from gpulinks.model.serialization import Plugins, find_model, resolve_settings
logging.basicConfig()
logging.getLogger("gpulinks").setLevel(logging.DEBUG)
directory, manifest = find_model(sys.argv[1])
context = InferenceContext(resolve_settings(manifest, None, ["run.batch_images=4"]), "cuda", Plugins())
client_end, server_end = create_socket_pair()
DeviceServer(lambda: context, use_graphs=True).accept_connection(server_end)
client, model = DeviceClient(Channel(client_end), directory, lambda: None), PixelModel.load(directory, context)
for count in (2, 9, 3):
    pixels = np.random.default_rng(count).integers(0, 256, (count, 3, 160, 160), np.uint8)
    request = PixelRequest({"pixels": pixels}, [None] * count, [None] * count, True)
    np.testing.assert_equal(client.submit_request(request)(), model.submit_request(request)())
if simulator := sys.modules.get("simulate_cuda"):
    simulator.launch_counts.clear(), simulator.sync_counts.clear()
    client.submit_request(request)()
    assert simulator.launch_counts.total() <= 8 and not simulator.sync_counts.total(), simulator.launch_counts
"""


def run_on_cuda(*arguments):
    if torch.cuda.is_available():
        return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    return run_simulated(arguments, capture_output=True, text=True)


def get_column(rows, name):
    return [row[name] for row in rows]


@pytest.fixture(scope="module", params=PRESETS)
def cpu_run(request, tmp_path_factory):
    """The preset's name, the output directory and the rows of a run on the CPU."""
    config, overrides = PRESETS[request.param]
    directory = tmp_path_factory.mktemp("cpu")
    results = gpulinks.run(SITE, directory, config=config, set=overrides, device="cpu", workers=0, progress=False)
    return request.param, directory, results.images.read().to_pylist()


def test_run_gives_cpu_paragraphs(cpu_run, tmp_path):
    preset, _, expected = cpu_run
    config, overrides = PRESETS[preset]
    options = [*(["--config", config] if config else []), *(f"--set={override}" for override in overrides)]
    process = run_on_cuda("-m", "gpulinks", "run", SITE, "-o", tmp_path, "--device", "cuda", "--workers", 1, *options)
    assert process.returncode == 0, process.stderr
    results = gpulinks.load(tmp_path)
    assert results.manifest.device.startswith("cuda")
    assert results.manifest.counts.linked == sum(row["paragraph"] is not None for row in expected)
    # The paper's linker depends on the visterms, and k-means converges to other ones under different rounding.
    # The next test compares it with a shared model.
    if preset == "default":
        assert get_column(results.images.read().to_pylist(), "paragraph") == get_column(expected, "paragraph")


def test_server_graph_equals_eager_calls_without_synchronizing(cpu_run):
    process = run_on_cuda("-c", SERVE, cpu_run[1])
    assert process.returncode == 0, process.stderr
    assert "captured a CUDA graph for 4 images" in process.stderr


def test_run_with_server_equals_run_without(tmp_path):
    site = write_site(tmp_path / "site", 15)
    for worker_count in (0, 2):
        options = ["-o", tmp_path / str(worker_count), "--device", "cuda", "--workers", worker_count, "-vv"]
        process = run_on_cuda(*build_command(site, *options)[1:])
        assert process.returncode == 0, process.stderr
    assert "captured a CUDA graph" in process.stderr
    assert read_rows(tmp_path / "2") == read_rows(tmp_path / "0")


def test_annotate_gives_cpu_paragraphs_and_scores(cpu_run):
    _, directory, expected = cpu_run
    process = run_on_cuda("-c", ANNOTATE, directory, SITE)
    assert process.returncode == 0, process.stderr
    rows = json.loads(process.stdout)
    assert get_column(rows, "paragraph") == get_column(expected, "paragraph")
    assert get_column(rows, "link_score") == pytest.approx(get_column(expected, "link_score"), abs=0.02)


@pytest.mark.parametrize(
    ("statement", "message"),
    [("torch.ones(2, device='cuda') + torch.ones(2)", "same device"), ("torch.ones(2).cuda().numpy()", "numpy")],
)
def test_device_errors_are_detected(statement, message):
    process = run_on_cuda("-c", f"import torch; {statement}")
    assert process.returncode == 1
    assert message in process.stderr.partition("Error: ")[2]
