"""The one use of what W&B does not offer to other code."""

import wandb

from safeckpt.errors import UnsupportedTypeError


def reference(name: str, uri: str) -> wandb.Artifact:
    """An artifact that points at a checkpoint.

    ``add_reference`` would open a cloud client of its own, without the root's credentials, or
    list the files. This is the entry that it makes for a bucket with ``checksum=False``.
    """
    artifact = wandb.Artifact(name, type="model")
    try:
        from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry

        fields = {"path": "checkpoint", "ref": uri, "digest": uri}
        artifact.manifest.add_entry(ArtifactManifestEntry(**fields))  # type: ignore[arg-type]
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UnsupportedTypeError(
            f"This release of safeckpt does not know the artifacts of wandb {wandb.__version__}. "
            "Upgrade safeckpt, or run pip install 'safeckpt[wandb]' for a wandb that it knows."
        ) from error
    return artifact
