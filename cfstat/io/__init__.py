"""File input and output: table readers, atomic writers, and serialization of fitted objects."""
