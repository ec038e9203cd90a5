"""plotnine figures, drawn from DataFrames alone. All but `figure`, `palette` and `results` import plotnine."""
