"""The preprocessors, where PyCFRL documents them."""

from cfstat.arrays import Preprocessor, SequentialPreprocessor

__all__ = ["Preprocessor", "SequentialPreprocessor"]
