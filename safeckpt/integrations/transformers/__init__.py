"""Hugging Face's ``Trainer``, with exact resumes. docs/transformers.md describes it."""

try:
    import accelerate  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    if error.name not in ("accelerate", "transformers"):
        raise
    raise ModuleNotFoundError(
        f"safeckpt.integrations.transformers needs {error.name}: "
        "pip install 'safeckpt[transformers]'",
        name=error.name,
    ) from None

from safeckpt.integrations.transformers.trainer import SafeCheckpointMixin, Trainer

__all__ = ["SafeCheckpointMixin", "Trainer"]
