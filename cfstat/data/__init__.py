"""Input tables: column roles, validation, and the encoding and decoding of labels. Tables are validated only here."""

from cfstat.data.decoding import decode_labels, decode_trajectories, decode_variable
from cfstat.data.panel import Panel, as_panel, encode_panel

__all__ = ["Panel", "as_panel", "decode_labels", "decode_trajectories", "decode_variable", "encode_panel"]
