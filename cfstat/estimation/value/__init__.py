"""The value of a policy: the mean discounted sum of rewards over a finite horizon, from each person's first state."""
