<!-- A tower of three boxes, a log that lies apart, and a ball to throw. -->
<mujoco model="pile">
  <include file="scene.xml"/>
  <option timestep="0.01" iterations="6" ls_iterations="8" integrator="implicitfast"/>
  <default>
    <geom contype="1" conaffinity="1" density="400" friction="0.7"/>
    <default class="box">
      <geom type="box" size="0.09 0.09 0.07"/>
    </default>
  </default>
  <worldbody>
    <camera name="side" pos="0 -1.6 0.6" xyaxes="1 0 0 0 0.25 1"/>
    <camera name="thrower" pos="-1.4 -0.35 0.55" xyaxes="0.2 -1 0 0.22 0.044 1"/>
    <body name="bottom" pos="0.25 0 0.07">
      <freejoint name="bottom"/><geom name="bottom" class="box" rgba="0.95 0.5 0.12 1"/>
    </body>
    <body name="middle" pos="0.25 0 0.215">
      <freejoint name="middle"/><geom name="middle" class="box" rgba="0.92 0.92 0.9 1"/>
    </body>
    <body name="top" pos="0.25 0 0.36">
      <freejoint name="top"/><geom name="top" class="box" rgba="0.95 0.5 0.12 1"/>
    </body>
    <body name="log" pos="-0.05 0.3 0.045" euler="0 90 0">
      <freejoint name="log"/>
      <geom name="log" type="capsule" size="0.045 0.12" rgba="0.55 0.38 0.24 1"/>
    </body>
    <body name="ball" pos="-0.45 0 0.06">
      <freejoint name="ball"/>
      <geom name="ball" type="sphere" size="0.06" density="2500" rgba="0.16 0.17 0.19 1"/>
    </body>
  </worldbody>
  <custom>
    <numeric name="launcher/ball/target" data="0.25 0 0.24 0.25"/>
  </custom>
</mujoco>
