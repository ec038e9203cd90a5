"""Noise models: invertible maps from inputs and noise to a response, whose noise can be recovered and replayed."""
