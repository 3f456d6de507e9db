"""Compatibility of the model and clustering files with format 1."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy
from upath import UPath

from gpulinks import Model
from gpulinks.model.serialization import read_model
from gpulinks.settings import Settings
from gpulinks.tagging.clustering import Clustering

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format_1"
MODEL_DIRECTORY = FIXTURE_DIRECTORY / "model"


def read_array_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.safetensors")}


def test_saving_format_1_model_preserves_arrays_and_manifest_keys(tmp_path):
    Model.load(MODEL_DIRECTORY, "cpu").save(tmp_path)
    assert len(read_array_files(tmp_path)) == 6
    files = read_array_files(tmp_path)
    linker_arrays = safetensors.numpy.load(files["linker.safetensors"])
    # Format 2 adds these arrays, which are empty for a format 1 model.
    for key in ("site_keys", "site_priors", "template_keys", "template_sites"):
        assert linker_arrays.pop(key).size == 0
    assert files | {"linker.safetensors": safetensors.numpy.save(linker_arrays)} == read_array_files(MODEL_DIRECTORY)
    manifest = json.loads((tmp_path / "model.json").read_text())
    assert list(manifest) == ["format_version", "settings", "inputs", "input_digests", "plugins", "files", "digest"]


def test_saving_format_1_clustering_preserves_arrays(tmp_path):
    directory = FIXTURE_DIRECTORY / "out" / "work" / "clustering"
    Clustering.load(UPath(directory), Settings()).save(UPath(tmp_path))
    assert len(read_array_files(tmp_path)) == 4
    assert read_array_files(tmp_path) == read_array_files(directory)


@pytest.mark.parametrize("key", ["seed", "run", "tagging.tags", "text.tagger"])
def test_digest_verifies_after_setting_is_added(tmp_path, key):
    """Without `key`, the manifest is one that a version older than that setting or section would have written."""
    path = shutil.copytree(MODEL_DIRECTORY, tmp_path / "model") / "model.json"
    manifest = json.loads(path.read_text())
    section, _, name = key.rpartition(".")
    del (manifest["settings"][section] if section else manifest["settings"])[name]
    path.write_text(json.dumps(manifest))

    assert read_model(path.parent).manifest.digest == manifest["digest"]
    settings, defaults = Model.load(path.parent, "cpu").settings, Settings()
    if section:
        settings, defaults = getattr(settings, section), getattr(defaults, section)
    assert getattr(settings, name) == getattr(defaults, name)
