"""Observations with named parts, images among them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ppg_mpi.envs import ObservationSpec


class NamedObservations:
    """Converts between dicts of tensors and the packed form, in which an observation is one row of bytes.

    Rollouts store the packed form. All methods accept any leading axes, such as (sequence, time).
    """

    def __init__(self, spec: ObservationSpec) -> None:
        self._layout = spec.layout()
        self._vector_bytes = 4 * spec.vector_size

    def vector(self, rows: Tensor) -> Tensor:
        """Return the parts of packed observations that are not images, as one float32 vector each."""
        return _as(rows[..., : self._vector_bytes], "float32")

    def unpack(self, rows: Tensor) -> dict[str, Tensor]:
        """Split packed observations into a tensor for each named part."""
        return {
            name: _as(rows[..., place], dtype).unflatten(-1, shape)
            for name, shape, dtype, place in self._layout
        }

    def normalized(self, parts: dict[str, Tensor], normalizer: nn.Module | None) -> dict[str, Tensor]:
        """Apply the normaliser to the parts that are not images, which it sees as one concatenated vector."""
        if normalizer is None:
            return parts
        sizes = {name: shape[0] for name, shape, _, _ in self._layout if len(shape) == 1}
        vector = normalizer(torch.cat([parts[name] for name in sizes], -1))
        return parts | dict(zip(sizes, vector.split(list(sizes.values()), -1), strict=True))

    def pack(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Join the named parts into rows of bytes. This is the inverse of `unpack`."""
        pieces = (
            parts[name].detach().to(getattr(torch, dtype)).flatten(-len(shape))
            for name, shape, dtype, _ in self._layout
        )
        return torch.cat([_as(piece, "uint8") for piece in pieces], -1)


class CombinedEncoder(nn.Module):
    """An encoder for each image, and an MLP that reads the images' features together with the other parts."""

    def __init__(
        self,
        spec: ObservationSpec,
        make_image_encoder: Callable[..., nn.Module],
        make_mlp: Callable[..., nn.Module],
    ) -> None:
        super().__init__()
        shapes = {name: shape for name, shape, _, _ in spec.layout()}
        self.image_names = [name for name, shape in shapes.items() if len(shape) == 3]
        self.other_names = [name for name, shape in shapes.items() if len(shape) == 1]
        images = {part.name: part.image for part in spec.parts}
        self.images = nn.ModuleList(make_image_encoder(images[name]) for name in self.image_names)
        self.joint = make_mlp((spec.vector_size + sum(encoder.outsize for encoder in self.images),))  # type: ignore[misc]
        self.outsize = self.joint.outsize

    def forward(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Map a dict of (N, ...) parts to (N, outsize) features."""
        features = [encoder(parts[name]) for name, encoder in zip(self.image_names, self.images, strict=True)]
        return self.joint(torch.cat([*features, *(parts[name] for name in self.other_names)], 1))


def _as(data: Tensor, dtype: str) -> Tensor:
    """Reinterpret a tensor's bytes as another dtype.

    The bytes are copied first, because a view would have to start at a multiple of the new element size.
    """
    flat = data.clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(getattr(torch, dtype)).view(*data.shape[:-1], -1)
