"""A tree of joints and where they are in each frame: a recording, or a character at rest."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

AXES = {
    f"{sign}{name}": np.eye(3)[i] * (-1 if sign else 1) for sign in ("", "-") for i, name in enumerate("xyz")
}


@dataclass(frozen=True)
class Skeleton:
    where: str
    names: list[str]  # The tip of a last bone, which BVH calls an End Site, has an empty one.
    parents: list[int]  # each before its children; -1 for the root
    rest: np.ndarray  # (joints, 3): positions with no joint turned
    positions: np.ndarray  # (frames, joints, 3)
    turns: np.ndarray  # (frames, joints, 3, 3): from the rest pose, about the world's axes

    def during(self, frames: slice) -> "Skeleton":
        return replace(self, positions=self.positions[frames], turns=self.turns[frames])

    def children(self, joint: int) -> list[int]:
        return [child for child, parent in enumerate(self.parents) if parent == joint]

    def lineage(self, joint: int) -> list[int]:
        """From the root down to the joint."""
        return [*self.lineage(self.parents[joint]), joint] if joint >= 0 else []

    def common_ancestor(self, one: int, other: int) -> int:
        return max(set(self.lineage(one)) & set(self.lineage(other)))

    def between(self, start: int, end: int) -> np.ndarray:
        return self.positions[:, end] - self.positions[:, start]

    def distance(self, start: int, end: int) -> float:
        """From the frames, since position channels can override a file's rest pose."""
        return float(np.median(np.linalg.norm(self.between(start, end), axis=1)))

    def seen_from(self, joint: int, vectors: np.ndarray) -> np.ndarray:
        """A vector for each frame, in the joint's own axes."""
        return np.einsum("fij,fi->fj", self.turns[:, joint], vectors)

    @cached_property
    def size(self) -> float:
        """Roughly the body's height. It leaves out the farthest joints, since a root can stay behind."""
        return float(np.median(np.ptp(np.percentile(self.positions, [10, 90], 1), 0).max(1)))

    @cached_property
    def bones(self) -> np.ndarray:
        """Each joint's distance from its parent."""
        return np.array([self.distance(max(parent, 0), joint) for joint, parent in enumerate(self.parents)])

    @cached_property
    def chains(self) -> list[list[int]]:
        """For each joint, the longest way from it down to a tip."""
        chains: dict[int, list[int]] = {}
        for joint in reversed(range(len(self.parents))):
            below = [chains[child] for child in self.children(joint)]
            chains[joint] = [joint, *max(below, key=lambda chain: self.bones[chain].sum(), default=[])]
        return [chains[joint] for joint in range(len(self.parents))]

    def reach(self, joint: int) -> float:
        """The length of the joint's chain, from its parent on."""
        return float(self.bones[self.chains[joint]].sum())


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def nearest_axis(direction: np.ndarray) -> str:
    return max(AXES, key=lambda name: AXES[name] @ direction)


def facing(up: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Rotation matrices that turn Y to `up`, and Z as near to `right` as that allows."""
    up, forward = unit(up), unit(np.cross(up, right))
    return np.stack([forward, np.broadcast_to(up, forward.shape), np.cross(forward, up)], -1)
