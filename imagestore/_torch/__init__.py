"""The classes of `imagestore.torch`, which turn a feed's batches into tensors."""

from imagestore._base.errors import missing_extra_error

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise missing_extra_error("torch", "imagestore.torch") from error
