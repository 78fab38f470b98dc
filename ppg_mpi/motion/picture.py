"""Renders characters offscreen."""

import os
import sys
from collections.abc import Sequence
from copy import copy as copied
from typing import Any

import mujoco
import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.motion import rotations
from ppg_mpi.motion.character import Character
from ppg_mpi.motion.physics import new_spec, places
from ppg_mpi.motion.scene import Scene

WIDTH = 480
HEIGHT = 320
# The RGBA colours of the simulated character and of the reference motion.
COLORS = ([0.95, 0.55, 0.2, 1], [0.45, 0.65, 0.9, 1])
GOAL_COLOR = [0.1, 0.7, 0.25, 1]
SKY = [0.93, 0.95, 0.98]


class Camera:
    """Draws one copy of a character per colour, and follows the first. The others stand to its left."""

    def __init__(self, character: Character, colors: Sequence[Any]) -> None:
        spec = new_spec()
        for copy, color in enumerate(colors):
            before = len(spec.geoms)
            character.add_to(spec, f"{copy}/")
            for shape in spec.geoms[before:]:
                shape.rgba = color
                shape.material = ""
        _add_scenery(spec)
        model = self._model = spec.compile()
        self._data = mujoco.MjData(model)
        self._places = [places(model, character, f"{copy}/")[0] for copy in range(len(colors))]
        mujoco.mj_kinematics(model, self._data)
        self._size = 2 * model.geom_rbound.max() + np.ptp(self._data.site_xpos, axis=0).max()
        model.stat.extent = self._size
        self._scene = mujoco.MjvScene(model, maxgeom=4 * model.ngeom)
        self._view = mujoco.MjvCamera()
        self._view.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._view.fixedcamid = 0
        self._canvas = _Canvas(model)

    def take(self, poses: Sequence[np.ndarray], goal: np.ndarray | None = None) -> np.ndarray:
        """Return an RGB image of the poses. With `goal`, an arrow leads from the first copy to that point."""
        model = self._model
        data = self._data
        apart = 0.7 * self._size
        for copy, (in_qpos, pose) in enumerate(zip(self._places, poses, strict=True)):
            data.qpos[in_qpos] = pose
            data.qpos[in_qpos[2]] -= copy * apart
        middle = [poses[0][0], 0.45 * self._size, poses[0][2] - apart * (len(poses) - 1) / 2]
        model.cam_pos[0] = middle + rotations.rotate(model.cam_quat[0], np.array([0, 0, 1.85 * self._size]))
        model.light_pos[0] = middle - 2 * self._size * model.light_dir[0]
        for stage in mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight:
            stage(model, data)
        mujoco.mjv_updateScene(
            model, data, mujoco.MjvOption(), None, self._view, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        if goal is not None:
            self._draw_arrow(poses[0][:3], goal)
        return self._canvas.draw(self._scene)

    def _draw_arrow(self, start: np.ndarray, end: np.ndarray) -> None:
        arrow = self._scene.geoms[self._scene.ngeom]
        kind = mujoco.mjtGeom.mjGEOM_ARROW
        width = self._size / 50
        self._scene.ngeom += 1
        mujoco.mjv_initGeom(
            arrow, kind, np.zeros(3), np.zeros(3), np.zeros(9), np.array(GOAL_COLOR, np.float32)
        )
        # MuJoCo draws an arrow at half the requested length, so ask for twice the length.
        mujoco.mjv_connector(arrow, kind, width, *([x, width, z] for x, _, z in (start, 2 * end - start)))

    def close(self) -> None:
        """Free the OpenGL context."""
        self._canvas.close()


class SceneCamera:
    """A camera that follows a robot in its own scene, with that scene's colours and lights."""

    def __init__(self, scene: Scene, model: Any) -> None:
        self._model = model = copied(model)
        model.vis.global_.offwidth = WIDTH
        model.vis.global_.offheight = HEIGHT
        model.vis.quality.shadowsize = 1024  # A small shadow map keeps software rendering fast enough.
        self._data = mujoco.MjData(model)
        self._root = scene.root
        self._scene = mujoco.MjvScene(model, maxgeom=4 * model.ngeom)
        self._options = mujoco.MjvOption()
        if (model.geom_group[np.isin(model.geom_bodyid, scene.bodies)] > 2).all():
            # Show every geom group, since the robot's geoms are all outside groups 0 to 2, which MuJoCo draws
            # by default.
            self._options.geomgroup[:] = True
        centers = scene.posed(scene.stance).xipos[scene.bodies]
        self._view = mujoco.MjvCamera()
        self._view.lookat[2] = (centers[:, 2].max() + scene.floor_height) / 2 * 1.15
        self._view.distance = 2.6 * max(
            np.ptp(centers, axis=0).max(), centers[:, 2].max() - scene.floor_height
        )
        self._view.azimuth = 130
        self._view.elevation = -15
        self._canvas = _Canvas(model)

    def take(self, qpos: np.ndarray) -> np.ndarray:
        """Return an RGB image, (HEIGHT, WIDTH, 3), of the scene at `qpos`."""
        model = self._model
        data = self._data
        data.qpos = qpos
        for stage in mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight:
            stage(model, data)
        self._view.lookat[:2] = data.subtree_com[self._root, :2]
        mujoco.mjv_updateScene(
            model, data, self._options, None, self._view, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        return self._canvas.draw(self._scene)

    def close(self) -> None:
        """Free the OpenGL context."""
        self._canvas.close()


class _Canvas:
    def __init__(self, model: Any) -> None:
        self._context = _gl_context()
        self._context.make_current()
        self._drawing = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)

    def draw(self, scene: Any) -> np.ndarray:
        self._context.make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._drawing)
        picture = np.empty((HEIGHT, WIDTH, 3), np.uint8)
        area = mujoco.MjrRect(0, 0, WIDTH, HEIGHT)
        mujoco.mjr_render(area, scene, self._drawing)
        mujoco.mjr_readPixels(picture, None, area, self._drawing)
        return picture[::-1].copy()

    def close(self) -> None:
        self._context.make_current()
        self._drawing.free()
        self._context.free()


def _gl_context() -> Any:
    """Create an OpenGL context. On Linux it is OSMesa's software renderer, unless MUJOCO_GL is set."""
    try:
        if sys.platform != "linux" or os.environ.get("MUJOCO_GL"):
            return mujoco.GLContext(WIDTH, HEIGHT)
        from mujoco.osmesa import GLContext

        return GLContext(WIDTH, HEIGHT)
    # Catch everything, since PyOpenGL raises several kinds of error for a missing library.
    except Exception as error:
        raise InputError(
            f"Drawing a character needs OpenGL, which did not start ({error!r:.100}). On Debian or Ubuntu, "
            "run: apt-get install libosmesa6. Training and scoring work without it."
        ) from None


def _add_scenery(spec: Any) -> None:
    kinds = mujoco.mjtTexture
    patterns = mujoco.mjtBuiltin
    spec.add_texture(
        type=kinds.mjTEXTURE_SKYBOX, builtin=patterns.mjBUILTIN_FLAT, rgb1=SKY, rgb2=SKY, width=8, height=48
    )
    tiles = {"rgb1": [0.8, 0.81, 0.83], "rgb2": [0.68, 0.7, 0.73], "width": 256, "height": 256}
    spec.add_texture(name="tiles", type=kinds.mjTEXTURE_2D, builtin=patterns.mjBUILTIN_CHECKER, **tiles)
    floor = spec.add_material(name="floor", texuniform=True, texrepeat=[2, 2], specular=0)
    floor.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "tiles"
    spec.worldbody.add_geom(
        type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], quat=rotations.Z_TO_Y, material="floor"
    )
    sun = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL
    spec.worldbody.add_light(
        type=sun, dir=[-0.2, -1, -0.4], diffuse=[0.25] * 3, ambient=[0.3] * 3, specular=[0] * 3
    )
    spec.worldbody.add_camera(quat=rotations.from_euler(-0.17, 0.85, 0), fovy=38)
    spec.worldbody.add_light(
        type=sun, dir=[-0.5, -1, -0.5], diffuse=[0.25] * 3, specular=[0] * 3, castshadow=False
    )
    spec.visual.quality.shadowsize = 1024
    spec.visual.map.shadowclip = 1.5
