"""The arguments of `run` and `fit`, validated before any work starts."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from upath import UPath

from gpulinks.errors import InputError, SettingsError
from gpulinks.executors.local import LocalContext
from gpulinks.executors.pool import get_cpu_count
from gpulinks.io.shards import Shard, ShardJob, create_jobs
from gpulinks.io.urls import is_web_url
from gpulinks.linking.labels import Labels, read_labels
from gpulinks.model.serialization import ModelManifest, Plugins, SerializedModel, read_model, resolve_settings
from gpulinks.pipeline.identity import RunIdentity
from gpulinks.settings import Config, Overrides, Settings, load_settings
from gpulinks.storage import Location, is_local, resolve_path

if TYPE_CHECKING:
    from gpulinks.devices import Device
    from gpulinks.model import Model

Inputs = Location | Iterable[Location]


class RunArguments:
    """The parameter names are those of `gpulinks.run`."""

    def __init__(
        self,
        inputs: Inputs,
        out: Location,
        model: "Location | Model | None",
        labels: Location | None,
        config: Config,
        set: Overrides,
        device: "Device",
        workers: int | None,
        plugins: Plugins,
    ) -> None:
        is_single = isinstance(inputs, str | os.PathLike | UPath) or not isinstance(inputs, Iterable)
        self.inputs: list[Location] = [inputs] if is_single else list(inputs)  # type: ignore[list-item, arg-type]
        if not self.inputs:
            raise InputError("no input was given")
        if workers is not None and (not isinstance(workers, int) or workers < 0):
            raise SettingsError(f"workers must be a non-negative integer, not {workers!r}")
        if model is not None and labels is not None:
            raise SettingsError("labels are used to fit a model, so labels and model can't both be given")
        self.output_directory = resolve_path(out)
        self.device, self.worker_count, self.plugins = device, workers, plugins
        self.model = None if model is None else _serialize_model(model)
        self.settings: Settings = (
            load_settings(config, set) if self.model is None else resolve_settings(self.model.manifest, config, set)
        )
        self.labels: Labels | None = None if labels is None else read_labels(labels)
        input_paths, identifiers = [resolve_path(path) for path in self.inputs], plugins.get_identifiers()
        _check_reachable([*input_paths, self.output_directory])
        if any(path.protocol == "memory" for path in [*input_paths, self.output_directory]):
            # A memory:// path is visible only in this process.
            self.worker_count = 0
        self.model_manifest = ModelManifest(
            settings=self.settings, inputs=list(map(str, input_paths)), plugins=identifiers
        )
        # These strings are stored in work/state.json and compared on resume, so their wording is part of the format.
        if labels is not None:
            labels_digest = hashlib.sha256(resolve_path(labels).read_bytes()).hexdigest()
            identifiers["--labels"] = f"a file with SHA-256 {labels_digest[:12]}"
        if self.model is not None:
            plugins.check_identifiers(self.model.manifest.plugins)
            identifiers["--model"] = f"a model with digest {self.model.manifest.digest!s:.12}"
        self.identity = RunIdentity(settings=self.settings, inputs=self.model_manifest.inputs, identifiers=identifiers)

    def create_context(self) -> LocalContext:
        worker_count = get_cpu_count() if self.worker_count is None else self.worker_count
        return LocalContext(self.settings, self.device, self.plugins, worker_count)

    def create_jobs(self, shards: Sequence[Shard], first_id: int = 0) -> list[ShardJob]:
        labeled_names: set[str] = set()
        if labels := self.labels:
            labeled_names = {*labels.pages, *(page or item for page, item in [*labels.images, *labels.paragraphs])}
        return create_jobs(shards, first_id, self.settings.run.fit_images, labeled_names)


def _serialize_model(model: "Location | Model") -> SerializedModel:
    """The files are kept in memory, because `model` may be inside the output directory that is overwritten."""
    return model.serialize_files() if hasattr(model, "serialize_files") else read_model(model)


def _check_reachable(paths: Iterable[UPath]) -> None:
    """Query each remote file system once. Their packages raise their own exception types, as for bad credentials."""
    for path in {path.protocol: path for path in paths if not is_local(path) and not is_web_url(str(path))}.values():
        try:
            path.exists()
        except Exception as error:
            raise InputError(f"{path} can't be reached: {error}") from error
