"""The errors that a user can cause and correct. The command line prints them without a traceback."""


class EmospikeError(ValueError):
    """Bad input or a bad setting. The message names the file or setting, and the cause."""


class SampleError(EmospikeError):
    """One sample can't be used. The caller that knows the sample's name prefixes it to the message."""


class NoDetectionError(SampleError):
    """Audio has no speech, or an image has no face. The sample gets no label, and evaluation counts an error."""


class FusionError(EmospikeError):
    """A network can't be compiled. The message names the part that no kernel can reproduce."""


class FusionWarning(UserWarning):
    """A network runs on BindsNET's step loop, correctly but slowly."""
