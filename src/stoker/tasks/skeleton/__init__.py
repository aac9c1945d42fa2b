"""Action recognition from sequences of joint positions."""
