"""Detection of sentinel codes, misspelled labels, outliers and values outside the training domain."""
