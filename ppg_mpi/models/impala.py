"""The IMPALA convolutional encoder."""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ppg_mpi.kernels import gpu_encoder
from ppg_mpi.kernels.encoder import FusedEncoder, Unsupported, why_not_covered
from ppg_mpi.kernels.encoder_calls import LastAction, Stacks
from ppg_mpi.models.init import more_columns, normed

# `_fused` keeps each encoder's C kernel outside the module, so that copying or saving an encoder carries
# no native state along.
_fused: weakref.WeakKeyDictionary[nn.Module, FusedEncoder] = weakref.WeakKeyDictionary()


def _conv(inputs: int, outputs: int, norm: float, stride: int = 1) -> nn.Conv2d:
    return normed(nn.Conv2d(inputs, outputs, 3, stride, padding=1), norm)


class _Block(nn.Module):
    """A residual block of two convolutions."""

    def __init__(self, channels: int, norm: float) -> None:
        super().__init__()
        self.conv0 = _conv(channels, channels, norm)
        self.conv1 = _conv(channels, channels, norm)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv1(self.conv0(x.relu()).relu())


class _Stack(nn.Module):
    """A convolution, a max pool that halves the image, and then some residual blocks."""

    def __init__(self, inputs: int, channels: int, blocks: int, block_norm: float, stride: int) -> None:
        super().__init__()
        self.entry = _conv(inputs, channels, 1.0, stride)
        for index in range(blocks):
            self.add_module(f"block{index}", _Block(channels, block_norm))

    def forward(self, x: Tensor) -> Tensor:
        entry, *blocks = self.children()
        x = F.max_pool2d(entry(x), 3, stride=2, padding=1)
        for block in blocks:
            x = block(x)
        return x


class ImpalaEncoder(nn.Module):
    """The convolutional encoder of IMPALA (arXiv 1802.01561), with an optional fused CPU kernel.

    The encoder maps (N, height, width, channels) frames to (N, outsize) features. uint8 frames are divided by
    255, and floating-point frames are taken as they are.

    Args:
        obs_shape: The (height, width, channels) of one frame.
        chans: The number of channels of each stack. A stack is a convolution, a max pool that halves the
            height and width, and some residual blocks.
        outsize: The number of output features.
        pool: Whether to average the last feature map over its positions, instead of flattening it.
        peaks: Whether to apply a ReLU to the last feature map, and keep each channel's maximum beside its
            mean. This needs `pool=True`.
        stride: The stride of the first convolution, 1 or 2. A stride of 2 leaves a quarter of the work.
        blocks: The number of residual blocks in each stack: 0, 1 or 2. The default is 2 in every stack.
        kernel: "fused" for the native CPU kernel, "torch" for plain PyTorch, or "auto", which uses the fused
            kernel whenever it supports the call. The weights are the same for all three.
        actions: If this is not 0, the dense layer also reads the last action, as a one-hot vector of this
            length.

    Raises:
        ValueError: An argument is out of range, or `kernel="fused"` does not support these sizes.
    """

    def __init__(
        self,
        obs_shape: Sequence[int] = (64, 64, 3),
        chans: Sequence[int] = (16, 32, 32),
        outsize: int = 256,
        *,
        pool: bool = False,
        peaks: bool = False,
        stride: int = 1,
        blocks: Sequence[int] | None = None,
        kernel: str = "auto",
        actions: int = 0,
    ) -> None:
        super().__init__()
        if len(obs_shape) != 3 or min(obs_shape) < 1:
            raise ValueError(f"obs_shape must be (height, width, channels), all positive, not {obs_shape}.")
        if not chans or min(chans) < 1:
            raise ValueError(f"chans must give each stack a positive width, like (16, 32, 32), not {chans}.")
        if outsize < 1:
            raise ValueError(f"outsize must be positive, not {outsize}.")
        if peaks and not pool:
            raise ValueError("peaks=True keeps each channel's maximum beside its mean. Set pool=True too.")
        if stride not in (1, 2):
            raise ValueError(f"stride must be 1 or 2, not {stride}.")
        blocks = (2,) * len(chans) if blocks is None else blocks
        if len(blocks) != len(chans) or not set(blocks) <= {0, 1, 2}:
            raise ValueError(f"blocks must give 0, 1 or 2 for each of the {len(chans)} stacks, not {blocks}.")
        if kernel not in ("auto", "fused", "torch"):
            raise ValueError(f"kernel must be 'auto', 'fused' or 'torch', not {kernel!r}.")
        if kernel == "fused" and (reason := why_not_covered(obs_shape, chans)):
            raise _cannot_fuse(reason)
        self.obs_shape = tuple(map(int, obs_shape))
        self.chans = tuple(map(int, chans))
        self.outsize = outsize
        self.pool = pool
        self.peaks = peaks
        self.stride = int(stride)
        self.kernel = kernel

        height, width, channels = self.obs_shape
        height = math.ceil(height / stride)
        width = math.ceil(width / stride)
        block_norm = max(1, sum(blocks)) ** -0.25
        for index, stack_channels in enumerate(self.chans):
            stack = _Stack(channels, stack_channels, blocks[index], block_norm, 1 if index else self.stride)
            self.add_module(f"stack{index}", stack)
            height = (height + 1) // 2
            width = (width + 1) // 2
            channels = stack_channels
        # A layer's repr has its kind, sizes, stride and padding.
        self._first_stacks = repr(self._stacks())
        inputs_per_channel = height * width
        if pool:
            inputs_per_channel = 2 if peaks else 1
        self.dense = normed(nn.Linear(channels * inputs_per_channel, outsize), 1.4)
        if actions:
            self.of_last_action = more_columns(self.dense, actions, 1.4)

    def forward(self, frames: Tensor, with_map: bool = False, last_action: Tensor | None = None) -> Any:
        """Encode a batch of frames.

        Args:
            frames: (N, height, width, channels), uint8 or floating-point.
            with_map: Whether to return the last feature map too. This needs `peaks=True`.
            last_action: (N, actions), the one-hot last action, for an encoder that was made with `actions`.

        Returns:
            The (N, outsize) features. With `with_map`, a pair of the features and the last feature map after
            its ReLU, of shape (N, channels, positions).
        """
        given = None if last_action is None else LastAction(last_action, self.of_last_action)
        features, last_map = self._features_and_map(frames, given)
        return (features, last_map) if with_map else features

    def _features_and_map(self, frames: Tensor, last_action: LastAction | None) -> tuple[Tensor, Any]:
        if not isinstance(frames, Tensor):
            raise ValueError(f"Frames must be a tensor, not a {type(frames).__name__}. Use torch.as_tensor.")
        if frames.shape[1:] != self.obs_shape:
            raise ValueError(f"Expected a batch of {self.obs_shape} frames, got shape {tuple(frames.shape)}.")
        if frames.dtype != torch.uint8 and not frames.is_floating_point():
            raise ValueError(f"Frames must be uint8 or floating-point, not {frames.dtype}.")
        if self.kernel == "fused" or (self.kernel == "auto" and not torch.compiler.is_compiling()):
            try:
                fused, weights = self.on_kernel()
                return fused(frames, weights, last_action)
            except Unsupported as reason:
                if self.kernel == "fused":
                    raise _cannot_fuse(reason) from None
        return self._forward_in_torch(frames, last_action)

    def last_map(self, frames: Tensor) -> Tensor:
        """Return the result of the last stack, as (N, channels, height, width)."""
        if gpu_encoder.takes(frames, self.chans):
            x = frames
            for index, stack in enumerate(self._stacks()):
                x = gpu_encoder.stack(x, list(stack.parameters()), 1 if index else self.stride)
            return x.permute(0, 3, 1, 2)
        # Permuting NHWC frames to NCHW leaves their memory channels-last, torch's fastest
        # layout for this encoder.
        x = frames.contiguous().permute(0, 3, 1, 2).to(self.dense.weight.dtype)
        if frames.dtype == torch.uint8:
            x = x / 255
        for stack in self._stacks():
            x = stack(x)
        return x

    def _forward_in_torch(self, frames: Tensor, last_action: LastAction | None) -> tuple[Tensor, Any]:
        x = self.last_map(frames)
        last_map = None
        if self.peaks:
            last_map = x.flatten(2).relu()
            x = torch.cat([last_map.mean(2), last_map.max(2).values], 1)
        else:
            x = x.mean((2, 3)) if self.pool else x.flatten(1)
        x = self.dense(x.relu())
        if last_action is not None:
            x = x + last_action.one_hot @ last_action.table
        return x.relu(), last_map

    def on_kernel(self) -> tuple[FusedEncoder, list[Tensor]]:
        """Return the encoder's fused kernel and the list of weights to call it with.

        Raises:
            Unsupported: The fused kernel cannot run now, for instance because autocast is on.
        """
        if torch.is_autocast_enabled("cpu"):
            raise Unsupported("the fused encoder computes in float32, but autocast is on")
        if (
            torch.compiler.is_compiling()
            or torch.jit.is_tracing()
            or torch._C._are_functorch_transforms_active()
        ):
            raise Unsupported("torch.compile, torch.jit and torch.func cannot see inside the fused encoder")
        weights = _collect_weights([*self._stacks(), self.dense], [])
        if self not in _fused:
            blocks = tuple(len(stack._modules) - 1 for stack in self._stacks())
            stacks = Stacks(self.obs_shape, self.stride, self.chans, blocks)
            _fused[self] = FusedEncoder(stacks, self.outsize, self.pool, self.peaks)
        return _fused[self], weights

    def has_its_own_stacks(self) -> bool:
        """Whether the stacks' layers still have the form in which the encoder makes them."""
        return repr(self._stacks()) == self._first_stacks

    def _stacks(self) -> list[nn.Module]:
        return [getattr(self, f"stack{index}") for index in range(len(self.chans))]


def _cannot_fuse(reason: object) -> ValueError:
    return ValueError(f"kernel='fused' cannot run: {reason}. kernel='auto' falls back on torch.")


def _collect_weights(layers: Iterable[Any], weights: list[Any]) -> list[Any]:
    """Append the layers' weights and biases to `weights`, in order, and return that list.

    Raise Unsupported if a layer has been replaced or has hooks, since the kernel would ignore either.
    """
    # The weights are collected at every forward pass, so the modules' dicts are read directly: nn.Module's
    # public accessors are slow.
    for layer in layers:
        if type(layer) not in (nn.Conv2d, nn.Linear, _Block, _Stack):
            raise Unsupported(
                f"a layer has been replaced by a {type(layer).__name__}, which the fused encoder cannot run"
            )
        state = vars(layer)
        if (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
        ):
            raise Unsupported("the fused encoder would skip the hooks on a layer")
        if state["_modules"]:
            _collect_weights(state["_modules"].values(), weights)
        else:
            weights += state["_parameters"].get("weight"), state["_parameters"].get("bias")
    return weights
