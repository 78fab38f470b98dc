<mujocoinclude>
  <body name="front" pos="0.2 0 0">
    <joint name="steer" axis="0 0 1" range="-1 1" stiffness="30" damping="1" armature="0.01"/>
    <joint name="drive" axis="0 1 0" stiffness="10" damping="1" armature="0.01"/>
    <geom type="sphere" size="0.1" mass="0.5"/>
  </body>
  <body name="left" pos="-0.15 0.2 0">
    <joint name="left" axis="0 1 0" stiffness="0.001" damping="0.001" armature="0.01"/>
    <geom type="sphere" size="0.1" mass="0.5"/>
  </body>
  <body name="right" pos="-0.15 -0.2 0">
    <joint name="right" axis="0 1 0" stiffness="0.001" damping="0.001" armature="0.01"/>
    <geom type="sphere" size="0.1" mass="0.5"/>
  </body>
</mujocoinclude>
