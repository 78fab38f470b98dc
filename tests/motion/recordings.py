"""BVH files written from known poses, on skeletons with the traits of real ones."""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

from tests.motion.creatures import clip_of

BIPED = clip_of()
WALK = BIPED.motions.each[0].poses[::3]
# The rows are our forward, up and right, in the file's axes.
Y_UP, Z_UP = np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]]), np.array([[0, -1, 0], [0, 0, 1], [-1, 0, 0]])
TRAITS = ["root above", "collars", "hip bones", "twists", "toes", "fingers", "tail", "left first"]


@dataclass
class Node:
    name: str
    positions: np.ndarray
    turns: Rotation
    children: list = field(default_factory=list)
    attached: Rotation = field(default_factory=Rotation.identity)

    def add(self, name, offset):
        """A joint that is fixed to this one."""
        self.children.append(Node(name, self.positions + self.turns.apply(offset), self.turns))
        return self.children[-1]


def skeleton(poses, character, traits):
    nodes = []
    for index, (joint, link) in enumerate(zip(character.joints, character.links, strict=True)):
        name, offset = f"rig:{index}", link.offset
        if not index:
            node = Node(name, poses[:, :3], Rotation.identity(len(poses)))
        else:
            parent, part = nodes[link.parent], joint.name.rpartition("_")[2]
            extra = {"shoulder": "collars", "hip": "hip bones", "knee": "twists", "elbow": "twists"}.get(part)
            if extra in traits:
                first = offset * {"collars": [0, 0.8, 0.2], "hip bones": 0, "twists": 0.5}[extra]
                parent, offset = parent.add(f"Shoulder{index}", first), offset - first
            node = parent.add(name, offset)
        node.attached = Rotation.from_quat(link.rotation, scalar_first=True)
        node.turns = node.turns * node.attached
        for columns in character.quaternions[character.balls == index]:
            node.turns = node.turns * Rotation.from_quat(poses[:, columns], scalar_first=True)
        for column in character.angles[character.hinges == index]:
            node.turns = node.turns * Rotation.from_rotvec(np.outer(poses[:, column], [0, 0, 1]))
        if "toes" in traits and joint.name.endswith("ankle"):
            node.add(f"toe{index}", [0.11, -0.05, 0])
        for finger in range(3 * ("fingers" in traits and joint.name.endswith("hand"))):
            node.add("finger", [0.02 * finger, -0.05, 0]).add("mid", [0, -0.03, 0]).add("tip", [0, -0.02, 0])
        nodes.append(node)
    if "tail" in traits:
        nodes[0].add("tail", [-0.25, 0, 0]).add("tail1", [-0.25, 0, 0]).add("tail2", [-0.2, 0, 0])
    if "root above" in traits:
        return Node("Reference", 0 * poses[:, :3], Rotation.identity(len(poses)), nodes[:1])
    return nodes[0]


def as_bvh(
    poses=WALK, character=BIPED.character, traits=(), rest="T", axes=Y_UP, unit=0.01, floor=0, channels="pZYX"
):
    """`rest` is "T", "own", or "along X". In `channels`, P is positions on all joints, and p on the root."""
    columns, order = [], channels.strip("pP")

    def block(node, parent, parent_rest):
        # The joint's own axes in the file are those of the character, turned by `own_rest`.
        own_rest = parent_rest * node.attached
        bone = node.children and node.turns[0].inv().apply((node.children[0].positions - node.positions)[0])
        if rest == "along X" and node.name not in ("Reference", "rig:0") and np.any(bone):
            own_rest = Rotation.align_vectors([axes[:, 0]], [bone])[0]
        elif rest == "T" and node.name in ("rig:6", "rig:12"):
            own_rest = Rotation.from_rotvec([np.pi / 2 * (1 if node.name == "rig:12" else -1), 0, 0])
        above = parent.turns * parent_rest.inv()
        shifts = above.inv().apply(node.positions - parent.positions) @ axes / unit
        turns = Rotation.from_rotvec((above.inv() * node.turns * own_rest.inv()).as_rotvec() @ axes)
        parts = [([f"{axis}rotation" for axis in order], turns.as_euler(order, degrees=True))]
        if "P" in channels or node.name in ("Reference", "rig:0"):
            parts.insert(channels[-1] in "pP", ([f"{axis}position" for axis in "XYZ"], shifts))
        names = [name for part in parts for name in part[0]]
        columns.extend(part[1] for part in parts)
        children = [
            block(child, node, own_rest) for child in node.children[:: -1 if "left first" in traits else 1]
        ]
        return "\n".join(
            [
                f"JOINT {node.name}\n{{\n\tOFFSET {' '.join(map(str, shifts[0]))}",
                f"\tCHANNELS {len(names)} {' '.join(names)}",
                *(children or ["End Site\n{\nOFFSET 0 0 0\n}"]),
                "}",
            ]
        )

    world = Node("", np.array([0, -floor, 0]), Rotation.identity())
    hierarchy = block(skeleton(poses, character, traits), world, Rotation.identity()).replace(
        "JOINT", "ROOT", 1
    )
    rows = [" ".join(f"{number:.7f}" for number in row) for row in np.hstack(columns)]
    return "\n".join(["HIERARCHY", hierarchy, "MOTION", f"Frames: {len(rows)}", "Frame Time: 0.1", *rows, ""])
