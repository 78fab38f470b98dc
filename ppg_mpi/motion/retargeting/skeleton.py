"""A tree of joints with their positions in each frame, for a recording or for a character at rest."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

AXES = {
    f"{sign}{name}": np.eye(3)[i] * (-1 if sign else 1) for sign in ("", "-") for i, name in enumerate("xyz")
}


@dataclass(frozen=True)
class Skeleton:
    """A tree of joints in motion. `where` names its file in error messages."""

    where: str
    # Each joint's name. It is empty for the tip of a last bone, which BVH calls an End Site.
    names: list[str]
    parents: list[int]  # Each joint's parent, or -1 for the root. Parents come before their children.
    rest: np.ndarray  # (joints, 3): the joints' positions in the rest pose, where no joint is rotated.
    positions: np.ndarray  # (frames, joints, 3): the joints' world positions.
    turns: np.ndarray  # (frames, joints, 3, 3): the joints' rotations from the rest pose, in world axes.

    def during(self, frames: slice) -> "Skeleton":
        """Return the skeleton with only these frames."""
        return replace(self, positions=self.positions[frames], turns=self.turns[frames])

    def children(self, joint: int) -> list[int]:
        """Return the joints whose parent is `joint`."""
        return [child for child, parent in enumerate(self.parents) if parent == joint]

    def lineage(self, joint: int) -> list[int]:
        """Return the joints from the root down to `joint`, inclusive."""
        return [*self.lineage(self.parents[joint]), joint] if joint >= 0 else []

    def common_ancestor(self, one: int, other: int) -> int:
        """Return the deepest joint that is in the lineage of both joints."""
        return max(set(self.lineage(one)) & set(self.lineage(other)))

    def between(self, start: int, end: int) -> np.ndarray:
        """Return the vector from joint `start` to joint `end` in each frame, (frames, 3)."""
        return self.positions[:, end] - self.positions[:, start]

    def distance(self, start: int, end: int) -> float:
        """Return two joints' median distance over the frames, since position channels can override the rest
        pose.
        """
        return float(np.median(np.linalg.norm(self.between(start, end), axis=1)))

    def seen_from(self, joint: int, vectors: np.ndarray) -> np.ndarray:
        """Express world vectors, (frames, 3), in the joint's own axes."""
        return np.einsum("fij,fi->fj", self.turns[:, joint], vectors)

    @cached_property
    def size(self) -> float:
        """The body's approximate height. Outlying joints are ignored, since an extra root can stay behind."""
        return float(np.median(np.ptp(np.percentile(self.positions, [10, 90], 1), 0).max(1)))

    @cached_property
    def bones(self) -> np.ndarray:
        """Each joint's distance from its parent."""
        return np.array([self.distance(max(parent, 0), joint) for joint, parent in enumerate(self.parents)])

    @cached_property
    def chains(self) -> list[list[int]]:
        """For each joint, the longest chain of joints from it down to a tip."""
        chains: dict[int, list[int]] = {}
        for joint in reversed(range(len(self.parents))):
            below = [chains[child] for child in self.children(joint)]
            chains[joint] = [joint, *max(below, key=lambda chain: self.bones[chain].sum(), default=[])]
        return [chains[joint] for joint in range(len(self.parents))]

    def reach(self, joint: int) -> float:
        """Return the length of the joint's longest chain, measured from the joint's parent."""
        return float(self.bones[self.chains[joint]].sum())


def unit(vectors: np.ndarray) -> np.ndarray:
    """Normalise vectors along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def nearest_axis(direction: np.ndarray) -> str:
    """Return the name in AXES, such as "-z", of the axis that is closest to `direction`."""
    return max(AXES, key=lambda name: AXES[name] @ direction)


def facing(up: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return rotation matrices that map Y to `up`, and Z as close to `right` as that allows."""
    up, forward = unit(up), unit(np.cross(up, right))
    return np.stack([forward, np.broadcast_to(up, forward.shape), np.cross(forward, up)], -1)
