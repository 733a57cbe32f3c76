from hal.models import find_folder

__all__ = ["find_folder"]
