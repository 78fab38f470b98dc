<mujoco model="cart">
  <!-- A tricycle with an arm. Its joints' stiffness and damping are PD gains. -->
  <compiler angle="radian"/>
  <worldbody>
    <body name="frame" pos="0 0 0.1">
      <freejoint/>
      <geom type="box" size="0.15 0.08 0.02" mass="3"/>
      <geom type="sphere" size="0.02" pos="0 0 0.1" contype="0" conaffinity="0" mass="0.5"/>
      <include file="wheels.xml"/>
      <body name="arm" pos="0 0 0.15">
        <joint name="lift" axis="0 1 0" range="-3.5 1.5" stiffness="3" damping="0.3" armature="0.01"/>
        <geom type="capsule" size="0.02" fromto="0 0 0 0.2 0 0" mass="1"/>
        <body name="pointer" pos="0.8 0 0"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="steer"/>
    <motor joint="drive"/>
    <motor joint="lift"/>
  </actuator>
</mujoco>
