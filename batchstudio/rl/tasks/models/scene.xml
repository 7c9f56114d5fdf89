<!-- The sky, floor and light that the built-in tasks share. -->
<mujoco>
  <visual>
    <headlight ambient="0.35 0.35 0.35" diffuse="0.45 0.45 0.45" specular="0 0 0"/>
    <rgba haze="0.62 0.69 0.77 1"/>
    <map shadowclip="2"/>
    <global offwidth="1920" offheight="1080"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.45 0.58 0.75" rgb2="0.75 0.8 0.86" width="64" height="384"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.3 0.34 0.4" rgb2="0.34 0.38 0.44" width="128" height="128"/>
    <material name="tiles" texture="tiles" texuniform="true" texrepeat="2 2"/>
  </asset>
  <worldbody>
    <light type="directional" mode="trackcom" pos="-0.9 -1.5 3" dir="0.3 0.5 -1" diffuse="0.65 0.65 0.62" specular="0.1 0.1 0.1"/>
    <geom name="floor" type="plane" size="0 0 0.5" material="tiles" rgba="1 1 1 1" contype="0" conaffinity="1"/>
  </worldbody>
</mujoco>
