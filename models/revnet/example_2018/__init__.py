"""Our RevNet and input, behind the interfaces that TensorFlow's 2018 example script imports."""
