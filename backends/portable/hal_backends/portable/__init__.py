"""The portable tier alone, for a torch device that has no backend of its own."""

from hal_backends.portable._plugin import PortablePlugin

__all__ = ["PortablePlugin"]
