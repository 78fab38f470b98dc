"""A small robot in a scene that has most of what a file can say."""

import numpy as np

# A loose ball comes first, the floor is raised, and the root rests turned. The legs can touch, the left foot
# collides only through a pair, and the tail is passive and tied to the left knee.
SCENE = """<mujoco><option timestep="0.004" integrator="implicitfast" cone="elliptic" gravity="0 0 -9"/>
<default><joint axis="0 1 0" armature=".02" frictionloss=".2" damping=".1"/><geom friction=".6"/></default>
<worldbody><geom name="floor" type="plane" size="1 1 1" pos="0 0 .2"/>
<body name="ball" pos=".25 0 .3"><freejoint/><geom size=".1" mass=".2"/></body>
<body name="trunk" pos="0 0 .711" euler="0 0 10"><freejoint/><geom name="trunk" size=".1" mass="4"/>
  <body name="left" pos="0 .1 0"><joint name="hip" axis="1 0 0" range="-40 40" actuatorfrcrange="-9 30"/>
    <geom type="capsule" fromto="0 0 -.1 0 0 -.25" size=".04"/>
    <body name="shin" pos="0 0 -.25"><joint name="knee"/>
      <geom name="foot" type="capsule" fromto="0 0 0 0 0 -.22" size=".04" contype="0"
      conaffinity="0"/></body></body>
  <body name="right" pos="0 -.1 0"><joint name="other" axis="1 0 0"/>
    <geom name="peg" type="capsule" fromto="0 0 -.1 0 0 -.47" size=".04"/></body>
  <body name="tail" pos="-.15 0 0"><joint name="tail" stiffness="2"/><geom size=".03" pos="-.1 0 0"/></body>
</body></worldbody>
<contact><pair geom1="foot" geom2="floor" friction="2 2"/><pair geom1="foot" geom2="peg"/></contact>
<equality><joint joint1="tail" joint2="knee"/></equality>
<tendon><fixed name="both"><joint joint="knee" coef="1"/><joint joint="other" coef="-.5"/></fixed></tendon>
<actuator>ACTUATORS</actuator></mujoco>"""
OTHERS = '<position joint="knee" kp="30"/><position joint="other" kp="30" kv="1"/>'
MOTORS = """<motor joint="hip" gear="10" ctrlrange="-2 1"/><motor joint="knee" forcerange="-3 3"/>
<motor joint="other" gear="-1"/>"""
STANDING = np.array([0, 0, 0.511, np.cos(np.radians(5)), 0, 0, np.sin(np.radians(5)), 0, 0, 0, 0])


def written(folder, actuators=MOTORS, text=SCENE, name="scene.xml", pose=STANDING):
    (folder / name).write_text(text.replace("ACTUATORS", actuators))
    np.savetxt(folder / "still.csv", [pose] * 30, delimiter=",")
    return {"character": str(folder / name), "motion": str(folder / "still.csv"), "quaternion": "wxyz"}
