<mujoco model="arm">
  <option timestep="0.02" integrator="implicitfast">
    <flag constraint="disable"/> <!-- The arm touches nothing, and its joints have no limits. -->
  </option>

  <default>
    <joint axis="0 1 0" damping="0.5" armature="0.05"/>
    <geom contype="0" conaffinity="0" rgba="0.55 0.65 0.8 1"/>
    <motor ctrlrange="-1 1"/>
  </default>

  <asset>
    <texture type="skybox" builtin="flat" rgb1="1 1 1" rgb2="1 1 1" width="8" height="8"/>
  </asset>

  <worldbody>
    <light pos="0 -2 2" dir="0 1 -1"/>
    <camera name="front" pos="0.1 -1.2 -0.25" xyaxes="1 0 0 0 0 1"/>
    <geom name="mount" type="box" pos="0 0.06 0" size="0.06 0.03 0.06" rgba="0.3 0.3 0.3 1"/>

    <body name="upper_arm">
      <joint name="shoulder"/>
      <geom type="capsule" fromto="0 0 0 0 0 -0.3" size="0.025" mass="0.4"/>
      <body name="forearm" pos="0 0 -0.3">
        <joint name="elbow"/>
        <geom type="capsule" fromto="0 0 0 0 0 -0.3" size="0.02" mass="0.3"/>
        <body name="payload" pos="0 0 -0.3">
          <geom type="sphere" size="0.035" mass="0.5" rgba="0.9 0.5 0.1 1"/>
        </body>
      </body>
    </body>

    <body name="target" mocap="true">
      <geom type="sphere" size="0.055" rgba="0.1 0.7 0.3 0.4"/>
    </body>
  </worldbody>

  <actuator>
    <motor joint="shoulder" gear="12"/>
    <motor joint="elbow" gear="6"/>
  </actuator>
</mujoco>
