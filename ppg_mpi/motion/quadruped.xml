<mujoco model="quadruped">
  <!-- The locomotion preset's own robot: 12 kg, with three motors in each leg. -->
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" armature="0.01" damping="1"/>
    <geom type="capsule" size="0.02" rgba="0.95 0.55 0.2 1"/>
    <motor ctrlrange="-40 40"/>
    <default class="roll"><joint axis="1 0 0" range="-0.8 0.8"/><geom type="sphere" size="0.035" mass="0.5"/></default>
    <default class="thigh"><joint range="-1 2.5"/><geom fromto="0 0 0 0 0 -0.2" mass="0.7"/></default>
    <default class="shin"><joint range="-2.6 -0.4"/><geom fromto="0 0 0 0 0 -0.2" mass="0.3"/></default>
  </default>
  <asset>
    <texture type="skybox" builtin="flat" rgb1="0.93 0.95 0.98" rgb2="0.93 0.95 0.98" width="8" height="48"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.8 0.81 0.83" rgb2="0.68 0.7 0.73" width="256" height="256"/>
    <material name="floor" texture="tiles" texuniform="true" texrepeat="2 2" specular="0"/>
  </asset>
  <worldbody>
    <light directional="true" dir="-0.2 -0.4 -1" ambient="0.3 0.3 0.3" diffuse="0.4 0.4 0.4"/>
    <geom name="floor" type="plane" size="0 0 1" material="floor" rgba="1 1 1 1"/>
    <body name="trunk" pos="0 0 0.35">
      <freejoint/>
      <geom type="box" size="0.2 0.07 0.05" mass="6"/>
      <body name="front_left_hip" pos="0.18 0.12 0" childclass="roll">
        <joint name="front_left_roll"/><geom/>
        <body name="front_left_thigh" childclass="thigh">
          <joint name="front_left_hip"/><geom/>
          <body name="front_left_shin" pos="0 0 -0.2" childclass="shin"><joint name="front_left_knee"/><geom/></body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.18 -0.12 0" childclass="roll">
        <joint name="front_right_roll"/><geom/>
        <body name="front_right_thigh" childclass="thigh">
          <joint name="front_right_hip"/><geom/>
          <body name="front_right_shin" pos="0 0 -0.2" childclass="shin"><joint name="front_right_knee"/><geom/></body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.18 0.12 0" childclass="roll">
        <joint name="rear_left_roll"/><geom/>
        <body name="rear_left_thigh" childclass="thigh">
          <joint name="rear_left_hip"/><geom/>
          <body name="rear_left_shin" pos="0 0 -0.2" childclass="shin"><joint name="rear_left_knee"/><geom/></body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.18 -0.12 0" childclass="roll">
        <joint name="rear_right_roll"/><geom/>
        <body name="rear_right_thigh" childclass="thigh">
          <joint name="rear_right_hip"/><geom/>
          <body name="rear_right_shin" pos="0 0 -0.2" childclass="shin"><joint name="rear_right_knee"/><geom/></body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="front_left_roll"/><motor joint="front_left_hip"/><motor joint="front_left_knee"/>
    <motor joint="front_right_roll"/><motor joint="front_right_hip"/><motor joint="front_right_knee"/>
    <motor joint="rear_left_roll"/><motor joint="rear_left_hip"/><motor joint="rear_left_knee"/>
    <motor joint="rear_right_roll"/><motor joint="rear_right_hip"/><motor joint="rear_right_knee"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0 0.35 1 0 0 0  0 0.6 -1.2  0 0.6 -1.2  0 0.6 -1.2  0 0.6 -1.2"/>
  </keyframe>
</mujoco>
