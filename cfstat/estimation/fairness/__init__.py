"""The CF metric along the logged actions and along each world's own, with intervals, floors and action rates."""
