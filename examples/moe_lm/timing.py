from hal.models.testing import Stopwatch, time_transformers

__all__ = ["Stopwatch", "time_transformers"]
