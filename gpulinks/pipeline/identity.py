"""The identity of a run, which decides whether a command may resume an output directory."""

from pydantic import Field
from upath import UPath

from gpulinks.errors import OutputError
from gpulinks.output_directory import VersionedModel
from gpulinks.settings import Settings, describe_differences
from gpulinks.storage import resolve_path

# These affect execution but not the rows, so they may change on resume.
_EXECUTION_SETTINGS = ("run.batch_images", "run.device_server", "run.timeout")


class RunIdentity(VersionedModel):
    """The arguments that produced an output directory. It prevents mixing the shards of different runs."""

    settings: Settings
    inputs: list[str]
    identifiers: dict[str, str] = Field(alias="given")
    """Identifies the model, labels, face detector and encoder, where the caller passed them."""

    def check_resumable(self, stored: "RunIdentity", output_directory: UPath) -> None:
        """Raise `OutputError` unless this run may resume `stored`.

        Settings are compared after parsing, so a key that an earlier release did not store has its default value.
        """
        differences = describe_differences(stored.settings, self.settings)
        changes = [description for key, description in differences.items() if key not in _EXECUTION_SETTINGS]
        for key in sorted(stored.identifiers.keys() | self.identifiers.keys()):
            if (previous := stored.identifiers.get(key, "none")) != (current := self.identifiers.get(key, "none")):
                changes.append(f"{key} was {previous} and is now {current}")
        # Omitting an input removes its rows, so it is accepted only if that input was deleted and another remains.
        omitted_inputs = [path for path in stored.inputs if path not in self.inputs]
        if len(omitted_inputs) < len(stored.inputs):
            omitted_inputs = [path for path in omitted_inputs if resolve_path(path).exists()]
        if omitted_inputs:
            changes.append(f"the input {omitted_inputs[0]} is no longer named")
        if changes:
            raise OutputError(
                f"{output_directory} holds another run: {'; '.join(changes)}. "
                "Repeat that run's command, choose another directory, or discard it with --overwrite"
            )
