"""Play a robot's exported policy in plain MuJoCo, with pushes. Nothing here imports ppg_mpi.

    ppg-mpi export runs/walk --out walk.onnx
    python scripts/examples/plain_mujoco.py g1.xml walk.csv walk.onnx --push 0.5

It is for a robot of hinges without a floor, whose joints' stiffness and damping are its PD gains, and a clip
of 30 frames a second with wxyz quaternions. The physics is not that of training: the step is shorter, the
integrator another, and the file's joint friction is on.
"""

import argparse

import mujoco
import numpy as np
import onnxruntime

HZ, SUBSTEPS = 30, 16
FRAMES_AHEAD = (0, 4, 12)


def load_robot(path):
    """The model with a floor and a position servo on each joint, and each servo's Kd / Kp."""
    spec, leads = mujoco.MjSpec.from_file(path), []
    spec.option.timestep, spec.option.integrator = 1 / HZ / SUBSTEPS, mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    for geom in spec.geoms:
        geom.contype = 0  # As in training, it collides with the floor and not with itself.
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    for actuator in spec.actuators:
        spec.delete(actuator)
    for joint in spec.joints[1:]:
        kp, kd = joint.stiffness[0], joint.damping[0]
        if kp <= 0 or joint.type != mujoco.mjtJoint.mjJNT_HINGE:
            raise SystemExit(f"{joint.name} is no hinge with a stiffness. Adapt load_robot to this robot.")
        spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT).set_to_position(kp, kd)
        joint.stiffness[0] = joint.damping[0] = 0
        leads.append(kd / kp)
    return spec.compile(), np.array(leads)


def in_axes_of(qpos, vector):
    result = np.empty(3)
    mujoco.mju_rotVecQuat(result, np.array(vector, float), qpos[3:7] * [1, -1, -1, -1])
    return result


def observe(data, last_action, poses, velocities, frame):
    sensors = [in_axes_of(data.qpos, [0, 0, -1]), data.qvel[3:6], data.qpos[7:], data.qvel[6:], last_action]
    reference = [velocities[frame, 6:]]
    for ahead in np.minimum(np.add(frame, FRAMES_AHEAD), len(poses) - 1):
        pose, velocity, turn = poses[ahead], velocities[ahead], np.empty(3)
        mujoco.mju_subQuat(turn, pose[3:7], data.qpos[3:7])
        reference += [
            turn,
            pose[7:] - data.qpos[7:],
            pose[2:3],
            in_axes_of(pose, velocity[:3]),
            velocity[3:6],
        ]
    parts = {"obs/sensors": sensors, "obs/reference": reference}
    return {name: np.concatenate(part, dtype=np.float32)[None] for name, part in parts.items()}


def targets(action, leads, poses, velocities, frame):
    """The reference in the middle of the step, ahead by each servo's lag, plus the action."""
    middle, rates = poses[frame : frame + 2, 7:].mean(0), velocities[frame : frame + 2, 6:].mean(0)
    return middle + leads * rates + 0.1 * action


def frame_velocities(model, poses):
    velocities = np.zeros((len(poses), model.nv))
    for frame in range(len(poses) - 1):
        mujoco.mj_differentiatePos(model, velocities[frame], 1 / HZ, poses[frame], poses[frame + 1])
    return velocities


def reaches_the_end(model, leads, poses, policy, push, rng):
    """Once a second, the root's velocity jumps by `push` in a random level direction."""
    data, velocities, action = mujoco.MjData(model), frame_velocities(model, poses), np.zeros(model.nu)
    data.qpos, data.qvel, push_at = poses[0], velocities[0], rng.integers(HZ)
    for frame in range(len(poses) - 1):
        action = policy.run(None, observe(data, action, poses, velocities, frame))[0][0]
        data.ctrl = targets(action, leads, poses, velocities, frame)
        if frame % HZ == push_at:
            angle = rng.uniform(0, 2 * np.pi)
            data.qvel[:2] += push * np.array([np.cos(angle), np.sin(angle)])
        mujoco.mj_step(model, data, SUBSTEPS)
        if data.qpos[2] < 0.6 * poses[frame + 1, 2]:
            return False
    return True


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in "robot", "clip", "policy":
        parser.add_argument(name)
    parser.add_argument("--push", type=float, default=0, help="in m/s")
    parser.add_argument("--episodes", type=int, default=50)
    flags = parser.parse_args(argv)
    model, leads = load_robot(flags.robot)
    poses, policy = np.loadtxt(flags.clip, delimiter=","), onnxruntime.InferenceSession(flags.policy)
    rngs = map(np.random.default_rng, range(flags.episodes))
    finished = sum(reaches_the_end(model, leads, poses, policy, flags.push, rng) for rng in rngs)
    print(f"The robot reached the end of the clip in {finished} of {flags.episodes} episodes.")


if __name__ == "__main__":
    main()
