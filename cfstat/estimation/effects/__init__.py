"""The effect of one decision's action against a reference action, and how it varies with what is known of a person."""
