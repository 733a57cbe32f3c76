"""One decoder, built from a model's specs and its checkpoint, and generation with it. No line names a device."""
