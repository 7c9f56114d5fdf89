<mujoco model="cartpole">
  <include file="scene.xml"/>
  <option timestep="0.02">
    <flag constraint="disable"/>
  </option>
  <default>
    <geom contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <geom name="rail" type="capsule" fromto="-1 0 0.2 1 0 0.2" size="0.015" rgba="0.7 0.72 0.75 1"/>
    <geom name="left_post" type="box" pos="-1 0 0.12" size="0.03 0.06 0.12" rgba="0.15 0.16 0.18 1"/>
    <geom name="right_post" type="box" pos="1 0 0.12" size="0.03 0.06 0.12" rgba="0.15 0.16 0.18 1"/>
    <body name="cart" pos="0 0 0.2">
      <joint name="slide" type="slide" axis="1 0 0" damping="0.05"/>
      <geom name="cart" type="box" size="0.13 0.08 0.05" mass="1" rgba="0.92 0.92 0.9 1"/>
      <body name="pole" pos="0 0 0.05">
        <joint name="hinge" axis="0 1 0" damping="0.002"/>
        <geom name="pole" type="capsule" fromto="0 0 0 0 0 0.7" size="0.025" mass="0.15" rgba="0.95 0.5 0.12 1"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="slide" joint="slide" gear="10" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
