"""The lite window: a Studio `Viewer` on glfw, imgui-bundle and MuJoCo's classic renderer."""
