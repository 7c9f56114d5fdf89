<!-- A 10 kg dog. Only its feet and torso collide, and only with the floor: that keeps MJX quick. -->
<mujoco model="quadruped">
  <include file="scene.xml"/>
  <compiler angle="radian"/>
  <option timestep="0.005" iterations="2" ls_iterations="5">
    <flag eulerdamp="disable"/>
  </option>
  <default>
    <geom contype="0" conaffinity="0" rgba="0.16 0.17 0.19 1"/>
    <joint axis="0 1 0" armature="0.02" damping="1.5"/>
    <position kp="90" forcerange="-35 35"/>
    <default class="roll">
      <joint axis="1 0 0"/>
    </default>
    <default class="hip">
      <geom type="cylinder" size="0.045 0.03" zaxis="0 1 0" mass="0.4"/>
    </default>
    <default class="thigh">
      <geom type="capsule" fromto="0 0 0 0 0 -0.2" size="0.024" mass="0.45" rgba="0.92 0.92 0.9 1"/>
    </default>
    <default class="knee">
      <joint range="-2.7 -0.3"/>
    </default>
    <default class="shin">
      <geom type="capsule" fromto="0 0 0 0 0 -0.2" size="0.014" mass="0.12"/>
    </default>
    <default class="foot">
      <geom type="sphere" pos="0 0 -0.2" size="0.025" mass="0.03" contype="1" priority="1" friction="0.9"/>
    </default>
  </default>
  <worldbody>
    <body name="torso" pos="0 0 0.3">
      <freejoint name="root"/>
      <camera name="chase" mode="track" pos="-0.9 -1 0.5" xyaxes="1 -0.9 0 0.27 0.3 1"/>
      <camera name="head" pos="0.34 0 0.06" xyaxes="0 -1 0 0.3 0 1" fovy="80"/>
      <geom name="torso" type="capsule" fromto="-0.17 0 0.01 0.17 0 0.01" size="0.075" mass="1" contype="1" rgba="0.95 0.5 0.12 1"/>
      <geom name="chassis" type="box" size="0.21 0.09 0.04" mass="4.7" rgba="0.95 0.5 0.12 1"/>
      <geom name="head" type="box" pos="0.27 0 0.05" size="0.055 0.05 0.035" mass="0.3" rgba="0.92 0.92 0.9 1"/>
      <geom name="visor" type="box" pos="0.315 0 0.058" size="0.013 0.042 0.013" mass="0"/>
      <body name="hip_fl" pos="0.2 0.12 0">
        <joint name="roll_fl" class="roll"/>
        <geom class="hip"/>
        <body name="thigh_fl">
          <joint name="hip_fl" class="hip"/>
          <geom class="thigh"/>
          <body name="shin_fl" pos="0 0 -0.2">
            <joint name="knee_fl" class="knee"/>
            <geom class="shin"/>
            <geom name="foot_fl" class="foot"/>
          </body>
        </body>
      </body>
      <body name="hip_fr" pos="0.2 -0.12 0">
        <joint name="roll_fr" class="roll"/>
        <geom class="hip"/>
        <body name="thigh_fr">
          <joint name="hip_fr" class="hip"/>
          <geom class="thigh"/>
          <body name="shin_fr" pos="0 0 -0.2">
            <joint name="knee_fr" class="knee"/>
            <geom class="shin"/>
            <geom name="foot_fr" class="foot"/>
          </body>
        </body>
      </body>
      <body name="hip_hl" pos="-0.2 0.12 0">
        <joint name="roll_hl" class="roll"/>
        <geom class="hip"/>
        <body name="thigh_hl">
          <joint name="hip_hl" class="hip"/>
          <geom class="thigh"/>
          <body name="shin_hl" pos="0 0 -0.2">
            <joint name="knee_hl" class="knee"/>
            <geom class="shin"/>
            <geom name="foot_hl" class="foot"/>
          </body>
        </body>
      </body>
      <body name="hip_hr" pos="-0.2 -0.12 0">
        <joint name="roll_hr" class="roll"/>
        <geom class="hip"/>
        <body name="thigh_hr">
          <joint name="hip_hr" class="hip"/>
          <geom class="thigh"/>
          <body name="shin_hr" pos="0 0 -0.2">
            <joint name="knee_hr" class="knee"/>
            <geom class="shin"/>
            <geom name="foot_hr" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position name="roll_fl" joint="roll_fl"/>
    <position name="hip_fl" joint="hip_fl"/>
    <position name="knee_fl" joint="knee_fl"/>
    <position name="roll_fr" joint="roll_fr"/>
    <position name="hip_fr" joint="hip_fr"/>
    <position name="knee_fr" joint="knee_fr"/>
    <position name="roll_hl" joint="roll_hl"/>
    <position name="hip_hl" joint="hip_hl"/>
    <position name="knee_hl" joint="knee_hl"/>
    <position name="roll_hr" joint="roll_hr"/>
    <position name="hip_hr" joint="hip_hr"/>
    <position name="knee_hr" joint="knee_hr"/>
  </actuator>
  <keyframe>
    <key name="stand" qpos="0 0 0.3 1 0 0 0  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"
         ctrl="0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"/>
  </keyframe>
</mujoco>
