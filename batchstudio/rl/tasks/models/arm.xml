<!-- An arm that swings in an upright plane. Its muscles wrap a ball at the shoulder and a drum at the elbow. -->
<mujoco model="arm">
  <include file="scene.xml"/>
  <compiler angle="radian"/>
  <option timestep="0.005" iterations="4" ls_iterations="6"/>
  <default>
    <geom contype="0" conaffinity="0" rgba="0.92 0.92 0.9 1"/>
    <joint axis="0 -1 0" damping="0.12" armature="0.004"/>
    <site size="0.004" rgba="0.16 0.17 0.19 1"/>
    <tendon width="0.003" rgba="0.75 0.25 0.25 1"/>
    <muscle ctrlrange="0 1" force="260" range="0.85 1.1"/>
    <default class="bone">
      <geom type="capsule" size="0.014" contype="1"/>
    </default>
    <default class="guide">
      <site group="4"/>
    </default>
  </default>
  <worldbody>
    <camera name="front" pos="0.15 -1.25 0.55" xyaxes="1 0 0 0 0.08 1"/>
    <camera name="above" pos="0.95 -0.7 1.15" xyaxes="0.66 0.75 0 -0.41 0.36 0.84"/>
    <geom name="foot" type="cylinder" pos="0 0.1 0.01" size="0.12 0.01" rgba="0.16 0.17 0.19 1"/>
    <geom name="post" type="capsule" fromto="0 0.1 0 0 0.1 0.74" size="0.016" rgba="0.16 0.17 0.19 1"/>
    <geom name="axle" type="capsule" fromto="0 0.1 0.6 0 0 0.6" size="0.012" rgba="0.16 0.17 0.19 1"/>
    <geom name="mount" type="capsule" fromto="0 0.1 0.74 0 -0.01 0.74" size="0.012" rgba="0.16 0.17 0.19 1"/>
    <geom name="shoulder" type="sphere" pos="0 0 0.6" size="0.045" rgba="0.95 0.5 0.12 1"/>
    <site name="mount_front" pos="0.014 0 0.74"/>
    <site name="mount_back" pos="-0.014 0 0.74"/>
    <body name="upper_arm" pos="0 0 0.6">
      <joint name="shoulder" range="-0.5 1.3"/>
      <geom name="upper_arm" class="bone" fromto="0 0 0 0 0 -0.25" mass="0.3"/>
      <geom name="elbow" type="cylinder" pos="0 0 -0.25" zaxis="0 1 0" size="0.032 0.022" mass="0.05" rgba="0.95 0.5 0.12 1"/>
      <site name="shoulder_front" class="guide" pos="0.08 0 0"/>
      <site name="shoulder_back" class="guide" pos="-0.08 0 0.03"/>
      <site name="upper_front" pos="0.018 0 -0.11"/>
      <site name="upper_back" pos="-0.018 0 -0.11"/>
      <site name="lower_front" pos="0.018 0 -0.13"/>
      <site name="lower_back" pos="-0.018 0 -0.13"/>
      <site name="elbow_front" class="guide" pos="0.06 0 -0.23"/>
      <site name="elbow_back" class="guide" pos="-0.05 0 -0.28"/>
      <body name="forearm" pos="0 0 -0.25">
        <joint name="elbow" range="0 1.9"/>
        <geom name="forearm" class="bone" fromto="0 0 0 0 0 -0.22" mass="0.2"/>
        <geom name="hand" type="sphere" pos="0 0 -0.24" size="0.028" mass="0.1" contype="1"/>
        <site name="forearm_front" pos="0.018 0 -0.09"/>
        <site name="forearm_back" pos="-0.018 0 -0.09"/>
      </body>
    </body>
    <body name="target" mocap="true" pos="0.42 0 0.45">
      <geom name="target" type="sphere" size="0.018" rgba="0.1 0.85 0.2 1"/>
    </body>
  </worldbody>
  <tendon>
    <spatial name="shoulder_flexor">
      <site site="mount_front"/><geom geom="shoulder" sidesite="shoulder_front"/><site site="upper_front"/>
    </spatial>
    <spatial name="elbow_flexor">
      <site site="lower_front"/><geom geom="elbow" sidesite="elbow_front"/><site site="forearm_front"/>
    </spatial>
    <spatial name="shoulder_extensor">
      <site site="mount_back"/><geom geom="shoulder" sidesite="shoulder_back"/><site site="upper_back"/>
    </spatial>
    <spatial name="elbow_extensor">
      <site site="lower_back"/><geom geom="elbow" sidesite="elbow_back"/><site site="forearm_back"/>
    </spatial>
  </tendon>
  <actuator>
    <muscle name="shoulder_flexor" tendon="shoulder_flexor" lengthrange="0.19 0.3"/>
    <muscle name="elbow_flexor" tendon="elbow_flexor" lengthrange="0.09 0.22"/>
    <muscle name="shoulder_extensor" tendon="shoulder_extensor" lengthrange="0.23 0.33"/>
    <muscle name="elbow_extensor" tendon="elbow_extensor" lengthrange="0.2 0.29"/>
  </actuator>
</mujoco>
